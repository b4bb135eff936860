#include <tensordict/models/rl/sum_tree.h>

#include <algorithm>
#include <numeric>

namespace tensordict::rl::internal {
namespace {

constexpr int64_t kGroup = 16;

template <class T>
std::span<const T> group_of(const std::vector<T>& level, int64_t group) {
  return std::span(level).subspan(group * kGroup, std::min(kGroup, std::ssize(level) - group * kGroup));
}

template <class T>
double sum_of(std::span<const T> parts) {
  return std::accumulate(parts.begin(), parts.end(), 0.0);
}

/// The member of `group` in which `mass` falls, and takes the members before it off `mass`. Where rounding leaves the
/// mass beyond them all, that is the last one with any weight.
template <class T>
int64_t descend(const std::vector<T>& level, int64_t group, double& mass) {
  const std::span<const T> parts = group_of(level, group);
  int64_t found = 0;
  for (int64_t k = 0; k < std::ssize(parts); ++k) {
    if (parts[k] > 0) found = k;
    if (mass < parts[k]) break;
    mass -= parts[k];
  }
  return group * kGroup + found;
}

}  // namespace

SumTree::SumTree(int64_t size) : weights_(size) {
  while (sums_.empty() || size > 1) {
    size = (size + kGroup - 1) / kGroup;
    sums_.emplace_back(size);
  }
}

void SumTree::update(int64_t first, int64_t end) {
  if (first >= end) return;
  int64_t last = end - 1;
  for (std::size_t level = 0; level < sums_.size(); ++level) {
    first /= kGroup;
    last /= kGroup;
    for (int64_t group = first; group <= last; ++group) {
      sums_[level][group] = level == 0 ? sum_of(group_of(weights_, group)) : sum_of(group_of(sums_[level - 1], group));
    }
  }
}

int64_t SumTree::find(double mass) const {
  int64_t group = 0;
  for (std::size_t level = sums_.size() - 1; level > 0; --level) group = descend(sums_[level - 1], group, mass);
  return descend(weights_, group, mass);
}

}  // namespace tensordict::rl::internal
