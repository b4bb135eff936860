#pragma once

#include <cstdint>

namespace tensordict::detail {

/// Scatters the bits of a number (the finaliser of SplitMix64).
/// Validation splits and each step's seeds follow from it, so a change would break the resuming of saved runs.
constexpr std::uint64_t mix_bits(std::uint64_t value) {
  value = (value ^ (value >> 30U)) * 0xBF58476D1CE4E5B9;
  value = (value ^ (value >> 27U)) * 0x94D049BB133111EB;
  return value ^ (value >> 31U);
}

}  // namespace tensordict::detail
