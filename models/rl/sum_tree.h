#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace tensordict::rl::internal {

/// Weights, and their sums in groups of 16, and so on up: under 5 bytes for each weight. A sum is always computed anew
/// from its parts, so no error builds up, and equal weights give an equal tree.
class SumTree {
 public:
  /// All weights are 0.
  explicit SumTree(int64_t size);

  std::span<float> weights() { return weights_; }
  /// Call this after changing the weights from `first` up to, but not including, `end`.
  void update(int64_t first, int64_t end);

  double total() const { return sums_.back()[0]; }
  /// The places at which the running sum passes `masses`, which it overwrites. Their weights are positive, if any is.
  /// All go down a level together, so that their cache misses overlap.
  void find(std::span<double> masses, std::span<int64_t> places) const;

 private:
  // Zeros fill the last group of each level.
  std::vector<float> weights_;
  std::vector<std::vector<double>> sums_;  // the lowest level first
};

}  // namespace tensordict::rl::internal
