#pragma once

// Which nodes of a saved tree are held out.

#include <tensordict/models/games/trees/tree_rows.h>

#include <ATen/core/Generator.h>

namespace tensordict::detail {

struct NodeSplit {
  at::Tensor training;  // ids
  at::Tensor held_out;
};

/// A random share of `count` things, as a mask; at least one unless the share is 0.
at::Tensor hold_out(int64_t count, double share, at::Generator& generator);

/// Holds out a share of the nodes that make rows, each by itself.
NodeSplit split_by_nodes(const Tree& tree, TreeRows::Sample sample, double share, at::Generator& generator);

/// Holds out as many, so that none is in a training row: paths and children are held out in small whole subtrees, and
/// a row of children that has a held-out one is not trained on.
NodeSplit split_by_rows(const Tree& tree, TreeRows::Sample sample, double share, at::Generator& generator);

}  // namespace tensordict::detail
