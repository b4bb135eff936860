#include <tensordict/core/support/message.h>
#include <tensordict/models/data/sources.h>
#include <tensordict/models/data/trees/rows.h>

#include <ATen/ATen.h>

namespace tensordict::detail {
namespace {

Fields tree_fields(TreeRows& o) {
  return {Field("path", "A saved tree. Its nodes are sampled evenly; with `children`, those that have any."),
          Field("game",
                "Without a `path`: the fields of [`k_in_a_row`](#k_in_a_row), for a tree of up to two million nodes.")
              .otherwise("tic-tac-toe"),
          Field("sample", o.sample, "The last two give [forests](forests.md#forests-from-a-tree).")
              .choices("nodes paths children subtrees ancestors"),
          Field("max_path", o.max_path,
                "With `paths`, keeps the last so many nodes of each. It is then the length of `path`.")
              .at_least(1)
              .otherwise("none"),
          Field("by_length", o.by_length,
                "Runs a batch in parts of similar length, with little padding. The gradient is the whole batch's.")
              .otherwise("`true` for a saved tree"),
          Field("keys", o.keys, "The fields to read.").otherwise("all"),
          validation_field("The share of the nodes that is held out; of a game, of the positions.", 1),
          Field("seed", o.seed, "Draws them.").at_least(0)};
}

}  // namespace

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

TreeRows read_tree_rows(const DataConfig& config) {
  TreeRows rows =
      read_fields(config, tree_fields, {.by_length = config.has("path"), .validation = held_out_share(config, 1)});
  if (config.has("max_path") && rows.sample != TreeRows::Sample::Paths) config.fail("max_path", "needs sample: paths");
  return rows;
}

TypeInfo tree_info() {
  return {
      "The nodes of a saved [tree](trees.md), or of the whole tree of a small game. A row holds one node's fields. "
      "With `paths` it also holds, under `path`, those from the root down to it; with `children`, those of its "
      "`children`. "
      "These lists are padded at the end, and `mask` is true where they have a node. No held-out node is anywhere in a "
      "training row, so with lists a saved tree's are held out in small whole subtrees. "
      "`run RUN --input TREE` predicts for each node of a saved tree, with its id under `node`, and `eval RUN "
      "data.path=TREE` scores them all.\n\n"
      "A game's nodes have `move` (the action that led there; at the root, the number of actions), `board`, `legal`, "
      "`optimal` (equal probabilities for the optimal moves) and `value` (1, 0 or -1 for the player to move). "
      "Positions that are not final are sampled evenly, each by a random move order. `accuracy` is the share of "
      "held-out positions in which the legal move with the highest `logits` is optimal; with `paths`, over four move "
      "orders of each.",
      tree_fields, "data: {type: tree, game: {rows: 2, columns: 3, k: 3}, sample: children, keys: [board, value]}"};
}

}  // namespace tensordict::detail
