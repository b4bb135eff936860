#pragma once

// Which nodes of a tree are held out.

#include <tensordict/models/data/trees/rows.h>

namespace tensordict::detail {

/// Nodes in groups, such as the move orders of one position. A draw picks a group, then one of its nodes.
class NodePool {
 public:
  /// Without `groups`, which has a number for each id, all are in one.
  explicit NodePool(const at::Tensor& ids, const at::Tensor& groups = {});

  int64_t groups() const { return sizes_.numel(); }
  at::Tensor draw(int64_t count, at::Generator& generator) const;
  at::Tensor draw_from(const at::Tensor& groups, at::Generator& generator) const;

 private:
  at::Tensor ids_, sizes_, starts_;
};

struct NodeSplit {
  NodePool training;
  at::Tensor held_out;          // ids
  bool holds_subtrees = false;  // whether each of those stands for all below it too
};

/// A random share of `count` things, as a mask; at least one unless the share is 0.
at::Tensor hold_out(int64_t count, double share, at::Generator& generator);

/// Holds out a share of the nodes that make rows, each by itself.
NodeSplit split_by_nodes(const Tree& tree, const TreeRows& rows);

/// Holds out as many, so that none is in a training row: paths and children are held out in small whole subtrees, and
/// a row of children that has a held-out one is not trained on. Nor is a subtree that has one, so those that are held
/// out are large, and have few nodes above them.
NodeSplit split_by_rows(const Tree& tree, const TreeRows& rows);

}  // namespace tensordict::detail
