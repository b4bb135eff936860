#pragma once

// The rows that the `tree` data makes of nodes, and the fields that say how.

#include <tensordict/core/tree.h>
#include <tensordict/models/dataset.h>

#include <limits>

namespace tensordict::detail {

struct TreeRows {
  enum class Sample : std::uint8_t { Nodes, Paths, Children, Subtrees, Ancestors };

  Sample sample = Sample::Nodes;
  Keys keys{};
  int64_t max_path = std::numeric_limits<int64_t>::max();
  bool by_length = false;
  double validation = 0;
  int64_t seed = 0;

  /// Whether a batch is a forest, in which a tree's own bool field `labelled` says which nodes have targets.
  bool is_forest() const { return sample == Sample::Subtrees || sample == Sample::Ancestors; }
  bool has_list() const { return sample == Sample::Paths || sample == Sample::Children; }
  /// Whether what a model sees for a node is what lies above it.
  bool looks_up() const { return sample == Sample::Paths || sample == Sample::Ancestors; }
  /// Where a row has its list of nodes.
  Key list_key() const { return sample == Sample::Paths ? "path" : "children"; }
  TensorDict gather(const Tree& tree, const at::Tensor& ids) const;
  /// The length of each node's list, in the order of `tree.nodes()`.
  std::vector<int64_t> list_lengths(const Tree& tree) const;
};

/// The tree's field `labelled` at `ids`; true if it has none.
at::Tensor labelled_nodes(const Tree& tree, const at::Tensor& ids);

TreeRows read_tree_rows(const DataConfig& config);

}  // namespace tensordict::detail
