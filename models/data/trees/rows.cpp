#include <tensordict/core/support/message.h>
#include <tensordict/models/config/document.h>
#include <tensordict/models/data/trees/rows.h>

#include <ATen/ATen.h>

namespace tensordict::detail {

at::Tensor labelled_nodes(const Tree& tree, const at::Tensor& ids) {
  if (std::ranges::count(tree.keys(Scope::Leaves), Key("labelled")) == 0) return at::ones(ids.sizes(), at::kBool);
  const at::Tensor labelled = tree.gather(ids, {"labelled"}).get("labelled");
  if (labelled.scalar_type() != at::kBool || labelled.sizes() != ids.sizes()) {
    fail<TypeError>("the tree's field \"labelled\" must be one bool for each node");
  }
  return labelled;
}

TensorDict TreeRows::gather(const Tree& tree, const at::Tensor& ids) const {
  if (is_forest()) {
    TensorDict forest = looks_up() ? tree.gather_ancestors(ids, keys) : tree.gather_subtrees(ids, keys);
    return forest.set("labelled", labelled_nodes(tree, forest.get("id")));
  }
  TensorDict batch = tree.gather(ids, keys);
  batch.set_batch_size({ids.numel()});
  if (sample == Sample::Nodes) return batch;
  const PaddedNodes list =
      sample == Sample::Paths ? tree.gather_paths(ids, keys, max_path) : tree.gather_children(ids, keys);
  return batch.set(list_key(), list.values).set("mask", list.mask);
}

std::vector<int64_t> TreeRows::list_lengths(const Tree& tree) const {
  const at::Tensor nodes = tree.nodes().contiguous();
  const at::IntArrayRef ids(nodes.const_data_ptr<int64_t>(), nodes.numel());
  std::vector<int64_t> lengths(ids.size());
  // `nodes` is depth first, so this holds the places of the nodes above the current one.
  std::vector<std::size_t> above;
  for (std::size_t place = 0; has_list() && place < ids.size(); ++place) {
    while (!above.empty() && ids[above.back()] != tree.parent(ids[place])) above.pop_back();
    if (sample == Sample::Children && !above.empty()) ++lengths[above.back()];
    above.push_back(place);
    if (sample == Sample::Paths) lengths[place] = std::min(std::ssize(above), max_path);
  }
  return lengths;
}

TreeRows read_tree_rows(const Config& config) {
  TreeRows rows{get_enum<TreeRows::Sample>(config, "sample", {"nodes", "paths", "children", "subtrees", "ancestors"})};
  rows.max_path = config.get_count("max_path", rows.max_path);
  if (config.has("max_path") && rows.sample != TreeRows::Sample::Paths) config.fail("max_path", "needs sample: paths");
  return rows;
}

}  // namespace tensordict::detail
