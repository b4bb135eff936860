#pragma once

#include <tensordict/core/tensordict.h>

#include <ATen/ATen.h>

#include <algorithm>
#include <numeric>
#include <random>

namespace tensordict::testing {

/// `parent` for a forest of `count` nodes, with some deep and some wide parts, and its rows in any order.
inline at::Tensor random_parents(int64_t count, std::uint32_t seed) {
  std::mt19937 random(seed);
  std::vector<int64_t> row(count), parent(count);
  std::iota(row.begin(), row.end(), 0);
  std::ranges::shuffle(row, random);
  for (int64_t node = 0; node < count; ++node) {
    const auto kind = random() % 8;
    parent[row[node]] = node == 0 || kind == 0 ? -1 : row[kind < 3 ? node - 1 : random() % node];
  }
  return at::tensor(parent, at::kLong);
}

inline std::vector<int64_t> children_of(const at::Tensor& parent, int64_t row) {
  std::vector<int64_t> children;
  for (int64_t other = 0; other < parent.numel(); ++other) {
    if (parent.const_data_ptr<int64_t>()[other] == row) children.push_back(other);
  }
  return children;
}

}  // namespace tensordict::testing
