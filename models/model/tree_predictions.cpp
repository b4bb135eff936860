#include <tensordict/core/ops.h>
#include <tensordict/core/storage/walk.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/config/pipeline/steps.h>
#include <tensordict/models/data/trees/rows.h>
#include <tensordict/models/model/predict.h>
#include <tensordict/models/tree_predictions.h>

namespace tensordict {
namespace detail {
namespace {

/// The rows that have what the model reads.
TreeRows rows_for(const Model& model, const Tree& tree, const std::string& source) {
  TreeRows rows;
  if (model.data && model.data->get<std::string>("type", "") == "tree") {
    rows = read_tree_rows(*model.data);
    rows.keys.clear();
  } else if (takes_forests(model)) {
    rows.sample = TreeRows::Sample::Subtrees;
  } else if (model.inputs.contains("mask")) {
    if (!entries_at(model.inputs, {"children"}).empty()) rows.sample = TreeRows::Sample::Children;
    if (!entries_at(model.inputs, {"path"}).empty()) rows.sample = TreeRows::Sample::Paths;
  }
  const Entries read = inputs_of(*model.module, model.inputs);
  const auto is_read = [&](const Key& key) { return std::ranges::count(read, key, &Entries::value_type::first) > 0; };
  for (const Key& field : tree.keys(Scope::Tensors)) {
    if (is_read(field) || is_read(rows.list_key() / field)) rows.keys.push_back(field);
  }
  if (rows.keys.empty()) {
    fail<KeyError>(source, " has none of the fields that the model reads, but ",
                   list_names(dotted_names(tree.keys(Scope::Tensors))));
  }
  return rows;
}

/// Writes `part` into the rows `places` of `whole`, and into the start of any dimension in which it is shorter.
void place_rows(TensorDict& whole, const at::Tensor& places, const TensorDict& part) {
  for (const auto& [key, value] : part.items(Scope::Tensors)) {
    const at::Tensor& rows = value.tensor();
    std::vector<int64_t> sizes = rows.sizes().vec();
    sizes[0] = whole.size(0);
    if (!whole.contains(key)) whole.set(key, rows.new_zeros(sizes));
    at::Tensor target = whole.get(key);
    for (int64_t dim = 1; dim < rows.dim(); ++dim) target = target.narrow(dim, 0, rows.size(dim));
    target.index_copy_(0, places, rows);
  }
}

/// The outputs for the nodes `ids`, which are all of the tree's in its order.
TensorDict predict_forests(const Model& model, const Tree& tree, const TreeRows& rows, const at::Tensor& ids,
                           const PredictOptions& options) {
  constexpr int64_t kNodesAtOnce = 4096;
  if (!rows.looks_up()) return predict(model, tree.gather_subtrees(ids.slice(0, 0, 1), rows.keys), options);
  TensorDict output({}, ids.sizes());
  for (int64_t begin = 0, end = 0; begin < ids.numel(); begin = end) {
    // The nodes above a part pass through the model again, so a deep tree has larger parts.
    const int64_t size = std::max({kNodesAtOnce, options.batch_size, tree.depth(ids[begin].item<int64_t>())});
    end = begin + std::min(size, ids.numel() - begin);
    const TensorDict part = predict(model, tree.gather_ancestors(ids.slice(0, begin, end), rows.keys), options);
    // Both are depth first, so those above come before the part's own.
    output.index_put_({at::indexing::Slice(begin, end)}, part.index({at::indexing::Slice(begin - end)}));
  }
  return output;
}

}  // namespace
}  // namespace detail

TensorDict predict(const Model& model, const Tree& tree, const PredictOptions& options) {
  using namespace detail;
  if (options.batch_size < 1) fail<ConfigError>("the batch size must be at least 1, got ", options.batch_size);
  const TreeRows rows = rows_for(model, tree, options.source);
  const at::Tensor ids = tree.nodes();
  const auto finish = [&](TensorDict output) {
    if (!output.contains("node")) output.set("node", ids);
    const Keys texts = text_keys(storage_of(tree.root().tensordict()));
    return texts.empty() ? output : with_texts_of(tree.gather(ids, texts), output);
  };
  if (rows.is_forest()) return finish(predict_forests(model, tree, rows, ids, options));
  // Longest first, so that each batch has little padding and the first one shows how large the outputs are.
  const at::Tensor order =
      at::tensor(rows.list_lengths(tree), at::kLong).argsort(/*stable=*/true, 0, /*descending=*/true);
  TensorDict output({}, {ids.numel()});
  Model ready = model;
  for (const at::Tensor& places : order.split(options.batch_size)) {
    TensorDict batch = rows.gather(tree, ids.index_select(0, places));
    // Leaves alone have no children at all, and a model takes no sequence of length 0.
    if (rows.sample == TreeRows::Sample::Children && batch.get("mask").size(1) == 0) {
      batch.set("children", pad(batch.get_tensordict("children"), {0, 0, 0, 1}));
      batch.set("mask", at::zeros({places.numel(), 1}, at::kBool));
    }
    ready = compiled_if_asked(ready, batch, options);
    place_rows(output, places, predict(ready, batch, options));
  }
  return finish(output);
}

}  // namespace tensordict
