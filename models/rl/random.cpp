// PCG64 is O'Neill's PCG XSL RR 128/64. The seed is spread as NumPy's SeedSequence does it, with its constants.

#include <tensordict/models/rl/random.h>

#include <bit>
#include <cmath>
#include <numbers>

namespace tensordict::rl {
namespace {

using Wide = __uint128_t;
using Halves = std::array<std::uint64_t, 2>;

constexpr Wide join_halves(Halves halves) { return Wide{halves[0]} << 64U | halves[1]; }
constexpr Halves split_halves(Wide x) { return {static_cast<std::uint64_t>(x >> 64U), static_cast<std::uint64_t>(x)}; }

/// A hash whose key changes with every use.
struct RollingHash {
  std::uint32_t key;
  std::uint32_t factor;

  std::uint32_t operator()(std::uint32_t value) {
    value ^= key;
    key *= factor;
    value *= key;
    return value ^ (value >> 16U);
  }
};

std::array<std::uint64_t, 4> spread_seed(std::uint64_t seed) {
  std::array<std::uint32_t, 4> pool{static_cast<std::uint32_t>(seed), static_cast<std::uint32_t>(seed >> 32U)};
  RollingHash stir{0x43b0d7e5, 0x931e8875};
  for (std::uint32_t& word : pool) word = stir(word);
  for (const std::uint32_t& from : pool) {
    for (std::uint32_t& to : pool) {
      if (&from == &to) continue;
      to = 0xca01f9dd * to - 0x4973f715 * stir(from);
      to ^= to >> 16U;
    }
  }
  RollingHash draw{0x8b51f9dd, 0x58f38ded};
  std::array<std::uint64_t, 4> words{};
  for (std::size_t i = 0; i < 8; ++i) words[i / 2] |= std::uint64_t{draw(pool[i % 4])} << (i % 2 * 32);
  return words;
}

}  // namespace

Random::Random(std::uint64_t seed) {
  const std::array<std::uint64_t, 4> words = spread_seed(seed);
  increment_ = split_halves(join_halves({words[2], words[3]}) << 1U | 1U);
  state_ = split_halves(join_halves(increment_) + join_halves({words[0], words[1]}));
  bits();
}

std::uint64_t Random::bits() {
  constexpr Wide kMultiplier = join_halves({0x2360ED051FC65DA4, 0x4385DF649FCCF645});
  state_ = split_halves(join_halves(state_) * kMultiplier + join_halves(increment_));
  return std::rotr(state_[0] ^ state_[1], static_cast<int>(state_[0] >> 58U));
}

double Random::uniform(double low, double high) {
  return low + (high - low) * (static_cast<double>(bits() >> 11U) * 0x1p-53);
}

int64_t Random::below(int64_t count) {
  return static_cast<int64_t>(Wide{bits()} * static_cast<std::uint64_t>(count) >> 64U);
}

double Random::normal() {
  const double radius = std::sqrt(-2 * std::log(1 - uniform()));
  return radius * std::cos(uniform(0, 2 * std::numbers::pi));
}

}  // namespace tensordict::rl
