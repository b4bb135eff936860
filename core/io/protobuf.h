#pragma once

// Writes the wire format of Protocol Buffers. A message is its fields one after another, and a field is its number and
// wire type, and then its value.

#include <array>
#include <bit>
#include <cstdint>
#include <string>
#include <string_view>

namespace tensordict::detail {

/// Little-endian, as the machine is.
template <class T>
std::string raw_bytes(T value) {
  const auto bytes = std::bit_cast<std::array<char, sizeof(T)>>(value);
  return {bytes.begin(), bytes.end()};
}

inline std::string varint(std::uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7U) bytes += static_cast<char>(value | 0x80U);
  return bytes + static_cast<char>(value);
}

inline std::string integer_field(unsigned number, std::int64_t value) {
  return varint(number << 3U) + varint(static_cast<std::uint64_t>(value));
}
inline std::string double_field(unsigned number, double value) { return varint(number << 3U | 1U) + raw_bytes(value); }
inline std::string float_field(unsigned number, float value) { return varint(number << 3U | 5U) + raw_bytes(value); }

/// What precedes a text or an inner message of `size` bytes.
inline std::string field_head(unsigned number, std::size_t size) { return varint(number << 3U | 2U) + varint(size); }
inline std::string bytes_field(unsigned number, std::string_view value) {
  return field_head(number, value.size()).append(value);
}

}  // namespace tensordict::detail
