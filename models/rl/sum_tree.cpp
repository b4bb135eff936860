#include <tensordict/models/rl/sum_tree.h>

#include <algorithm>
#include <array>
#include <numeric>

namespace tensordict::rl::internal {
namespace {

constexpr int64_t kGroup = 16;

int64_t groups_for(int64_t size) { return (size + kGroup - 1) / kGroup; }

template <class T>
double sum_of(const std::vector<T>& level, int64_t group) {
  return std::accumulate(level.begin() + group * kGroup, level.begin() + (group + 1) * kGroup, 0.0);
}

/// Replaces each group in `places` by its member in which the mass falls, and takes the members before that off the
/// mass. Where rounding leaves a mass beyond them all, that is the last one with any weight.
template <class T>
void descend(const std::vector<T>& level, std::span<double> masses, std::span<int64_t> places) {
  for (const int64_t group : places) __builtin_prefetch(&level[group * kGroup]);
  for (std::size_t i = 0; i < places.size(); ++i) {
    const T* parts = &level[places[i] * kGroup];
    std::array<double, kGroup> before{};
    int64_t found = 0;
    // Counting, since leaving the loop early would be a branch that cannot be predicted.
    for (int64_t k = 1; k < kGroup; ++k) {
      before[k] = before[k - 1] + parts[k - 1];
      found += static_cast<int64_t>(before[k] <= masses[i]);
    }
    while (parts[found] == 0 && found > 0) --found;
    masses[i] -= before[found];
    places[i] = places[i] * kGroup + found;
  }
}

}  // namespace

SumTree::SumTree(int64_t size) : weights_(groups_for(size) * kGroup) {
  while (sums_.empty() || size > 1) {
    size = groups_for(size);
    sums_.emplace_back(groups_for(size) * kGroup);
  }
}

void SumTree::update(int64_t first, int64_t end) {
  if (first >= end) return;
  int64_t last = end - 1;
  for (std::size_t level = 0; level < sums_.size(); ++level) {
    first /= kGroup;
    last /= kGroup;
    for (int64_t group = first; group <= last; ++group) {
      sums_[level][group] = level == 0 ? sum_of(weights_, group) : sum_of(sums_[level - 1], group);
    }
  }
}

void SumTree::find(std::span<double> masses, std::span<int64_t> places) const {
  std::ranges::fill(places, 0);
  for (std::size_t level = sums_.size() - 1; level > 0; --level) descend(sums_[level - 1], masses, places);
  descend(weights_, masses, places);
}

}  // namespace tensordict::rl::internal
