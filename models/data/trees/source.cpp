#include <tensordict/core/support/message.h>
#include <tensordict/models/data/fingerprint.h>
#include <tensordict/models/data/padding.h>
#include <tensordict/models/data/sources.h>
#include <tensordict/models/data/trees/source.h>

#include <ATen/ATen.h>

#include <algorithm>
#include <span>

namespace tensordict::detail {
namespace {

constexpr int64_t kNodesAtOnce = 16'384;

/// A hash of the structure and of every value.
std::string digest(const Tree& tree) {
  BulkHash hash;
  for (const at::Tensor& ids : tree.nodes().split(kNodesAtOnce)) {
    const at::Tensor parents = ids.clone(at::MemoryFormat::Contiguous);
    for (int64_t& id : std::span(parents.data_ptr<int64_t>(), parents.numel())) id = tree.parent(id);
    hash.add(TensorDict({{"id", ids}, {"parent", parents}}, {})).add(tree.gather(ids));
  }
  return hash.str();
}

/// An int64 field with no negative value may hold tokens or labels.
int64_t count_classes(const Tree& tree, const Item& field) {
  if (field.value.tensor().scalar_type() != at::kLong || field.value.tensor().numel() == 0) return 0;
  int64_t largest = 0;
  for (const at::Tensor& ids : tree.nodes().split(kNodesAtOnce)) {
    const auto [least, most] = tree.gather(ids, Keys(1, field.key)).get(field.key).aminmax();
    if (least.item<int64_t>() < 0 || most.item<int64_t>() == INT64_MAX) return 0;
    largest = std::max(largest, most.item<int64_t>());
  }
  return largest + 1;
}

}  // namespace

TreeSource::TreeSource(const DataConfig& config, Tree tree, TreeRows rows, NodeSplit split, std::string fingerprint)
    : tree_(std::move(tree)), rows_(std::move(rows)), split_(std::move(split)), fingerprint_(std::move(fingerprint)) {
  if (!config.has("keys")) rows_.keys = tree_.keys(Scope::Tensors);
  if (split_.training.groups() == 0 && !config.all_held_out) config.fail("validation", "no node is left to train on");
  if (rows_.keys.empty()) config.fail("keys", "there is no field to read");
  const Node root = tree_.root();
  const TensorDict fields = root.tensordict();
  for (const Key& key : rows_.keys) {
    if (!fields.contains(key)) {
      config.fail("keys", "the tree has no field " + quote_key(key) +
                              suggest(key.str(), dotted_names(tree_.keys(Scope::Tensors))));
    }
    if ((rows_.has_list() && (key.starts_with("mask") || key.starts_with(rows_.list_key()))) ||
        (rows_.is_forest() && (key.starts_with("parent") || key.starts_with("id")))) {
      config.fail("keys", "the field " + quote_key(key) +
                              " collides with an entry that this source adds; list the others in `keys`");
    }
  }
  // A model that is sized for the cap also takes the deeper trees that it may be run on.
  const int64_t longest =
      config.has("max_path") ? rows_.max_path : std::max<int64_t>(std::ranges::max(rows_.list_lengths(tree_)), 1);
  for (const Item& field : fields.select(rows_.keys).items(Scope::Tensors)) {
    Spec spec{.shape = field.value.tensor().sizes().vec(),
              .dtype = field.value.tensor().scalar_type(),
              .classes = count_classes(tree_, field)};
    specs_[field.key] = spec;
    if (!rows_.has_list()) continue;
    spec.shape.insert(spec.shape.begin(), longest);
    specs_[rows_.list_key() / field.key] = spec;
  }
  if (rows_.has_list()) specs_["mask"] = {.shape = {longest}, .dtype = at::kBool};
  if (!rows_.is_forest()) return;
  specs_["parent"] = specs_["id"] = {.dtype = at::kLong};
  specs_["labelled"] = {.dtype = at::kBool};
}

TensorDict TreeSource::validation(int64_t start, int64_t count) {
  const at::Tensor ids = held_out().narrow(0, start, count);
  TensorDict batch = rows_.gather(tree_, ids);
  if (!rows_.is_forest() || split_.holds_subtrees) return batch;
  // The other nodes were trained on, or count in another batch.
  const at::Tensor asked = gives_ancestors() ? at::isin(batch.get("id"), ids) : batch.get("parent") < 0;
  return batch.set("labelled", batch.get("labelled") & asked);
}

std::vector<TensorDict> TreeSource::split_batch(const TensorDict& batch) const {
  if (!rows_.by_length || !rows_.has_list()) return {batch};
  // Depths are spread more evenly than the lengths of texts, so each cut saves less.
  return split_by_length(batch, {{"mask", Keys(1, rows_.list_key())}}, {.share = 1.0 / 16, .positions = 64});
}

std::shared_ptr<DataSource> make_tree_data(const DataConfig& config) {
  const TreeRows rows = read_tree_rows(config);
  const Tree tree = load_tree(data_path(config, "a saved tree"));
  return std::make_shared<TreeSource>(config, tree, rows, split_by_rows(tree, rows), digest(tree));
}

}  // namespace tensordict::detail
