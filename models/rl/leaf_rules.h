#pragma once

#include <tensordict/models/rl/column.h>
#include <tensordict/models/rl/environment.h>

#include <optional>

namespace tensordict::rl::internal {

/// How an error about row `i` of that leaf begins.
std::string place_of(int64_t i, const ActionLeaf& leaf);

/// What one leaf of an action may be, row by row.
class LeafRules {
 public:
  /// Shares the leaf's mask, if that is among the `shown`.
  LeafRules(ActionLeaf leaf, const std::vector<Column>& shown);

  const ActionLeaf& leaf() const { return leaf_; }
  /// Clips row `i` of a vector to the bounds. Throws Error for NaN, or a choice that is not allowed.
  void enforce(const Column& action, int64_t i) const;
  /// Makes row `i` uniformly random among what is allowed.
  void draw(const Column& action, int64_t i, Random& random) const;

 private:
  ActionLeaf leaf_;
  std::vector<int64_t> sizes_;
  std::optional<Column> legal_;
};

}  // namespace tensordict::rl::internal
