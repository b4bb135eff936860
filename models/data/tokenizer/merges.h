#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

namespace tensordict::detail {

/// The pairs of tokens that byte-pair encoding joins.
class Merges {
 public:
  /// A pair that is added later ranks lower.
  void add(int64_t left, int64_t right, int64_t joined);
  /// Joins the best-ranked neighbours of `word` first, leftmost among equals, and appends what is left to `tokens`.
  void apply(std::span<const int64_t> word, std::vector<int64_t>& tokens) const;

 private:
  struct Merge {
    int64_t rank;
    int64_t token;
  };

  std::unordered_map<uint64_t, Merge> merges_;
  int64_t count_ = 0;
};

}  // namespace tensordict::detail
