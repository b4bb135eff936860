#pragma once

#include <array>
#include <cstdint>

namespace tensordict::rl {

/// A small, quick generator that is the same on every platform: PCG64, seeded as NumPy's `default_rng(seed)`.
/// `uniform` gives NumPy's numbers, so a simulator can start its episodes as its twin in Gymnasium does.
class Random {
 public:
  explicit Random(std::uint64_t seed);

  /// 64 random bits.
  std::uint64_t bits();
  /// From `low` up to, but not including, `high`.
  double uniform(double low = 0, double high = 1);
  /// From 0 to `count - 1`.
  int64_t below(int64_t count);
  /// Of mean 0 and variance 1.
  double normal();

 private:
  std::array<std::uint64_t, 2> state_{};  // each of 128 bits, the high half first
  std::array<std::uint64_t, 2> increment_{};
};

}  // namespace tensordict::rl
