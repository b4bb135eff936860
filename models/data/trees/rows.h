#pragma once

// The rows that the `tree` data makes of nodes.

#include <tensordict/core/tree.h>
#include <tensordict/models/config/config.h>

#include <limits>

namespace tensordict::detail {

struct TreeRows {
  enum class Sample : std::uint8_t { Nodes, Paths, Children };

  Sample sample = Sample::Nodes;
  Keys keys{};
  int64_t max_path = std::numeric_limits<int64_t>::max();

  /// Where a row has its list of nodes.
  Key list_key() const { return sample == Sample::Paths ? "path" : "children"; }
  TensorDict gather(const Tree& tree, const at::Tensor& ids) const;
  /// The length of each node's list, in the order of `tree.nodes()`.
  std::vector<int64_t> list_lengths(const Tree& tree) const;
};

/// The `sample` and `max_path` fields.
TreeRows read_tree_rows(const Config& config);

}  // namespace tensordict::detail
