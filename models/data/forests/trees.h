#pragma once

// Takes forests apart, without ever cutting through a tree.

#include <tensordict/core/tree/levels.h>
#include <tensordict/models/config/source.h>

namespace tensordict::detail {

/// The trees of a forest, numbered in the order of their roots.
class Trees {
 public:
  /// Shares the tensors, which are on the CPU. Throws TreeError, naming `op` and a row, if they are no forest.
  Trees(std::string_view op, TensorDict forest);

  const TensorDict& forest() const { return forest_; }
  int64_t size() const { return groups_.size(); }
  /// Where a tree's nodes are in the forest, in their order there.
  std::span<const int64_t> rows(int64_t tree) const { return groups_[tree]; }
  /// The same for the trees from `begin` up to `end`.
  at::Tensor rows(int64_t begin, int64_t end) const;
  /// A forest with a copy of each of `trees`.
  TensorDict take(std::span<const int64_t> trees) const;
  TensorDict take(int64_t begin, int64_t end) const;

 private:
  TensorDict forest_;
  RowGroups groups_;
  std::vector<int64_t> parents_;  // for each row, its parent's place among the rows of their tree
};

/// For each node, how many of its siblings come before it; 0 at a root.
at::Tensor sibling_positions(std::span<const int64_t> parents);

/// The share from `begin` to `end` of a batch of forests that `data` gave when asked for `total`. That is whole trees,
/// or of paths that share their nodes, some labelled nodes with those above them. It may have no row.
TensorDict forest_part(const DataSource& data, const TensorDict& batch, int64_t begin, int64_t end, int64_t total);

}  // namespace tensordict::detail
