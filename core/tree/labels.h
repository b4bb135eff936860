#pragma once

#include <tensordict/core/tree.h>

#include <cstring>
#include <unordered_map>

namespace tensordict::detail {

/// A label in nine bytes, so that comparing two needs no strings.
struct PackedLabel {
  /// Sorts 1 to 8 are names of that length, whose bytes are in `code`.
  static constexpr std::uint8_t kInteger = 0;
  static constexpr std::uint8_t kLongest = 8;
  static constexpr std::uint8_t kInterned = 9;

  int64_t code = 0;
  std::uint8_t sort = kInteger;

  /// Packs a name of 1 to `kLongest` bytes as its start and its end, which may overlap, so that no loop is needed.
  static PackedLabel of_short(std::string_view name) {
    const std::size_t size = name.size();
    const auto byte = [&](std::size_t i) { return std::uint64_t{static_cast<unsigned char>(name[i])}; };
    const auto word = [&](std::size_t i) {
      std::uint32_t bytes = 0;
      std::memcpy(&bytes, name.data() + i, sizeof(bytes));
      return std::uint64_t{bytes};
    };
    const std::uint64_t code =
        size >= 4 ? word(0) | word(size - 4) << 32 : byte(0) | byte(size / 2) << 8 | byte(size - 1) << 16;
    return {static_cast<int64_t>(code), static_cast<std::uint8_t>(size)};
  }

  bool operator==(const PackedLabel&) const = default;
};

/// The integer that `std::to_string` would spell as `name`, if there is one.
std::optional<int64_t> canonical_integer(std::string_view name);

/// Packs and unpacks labels, and keeps the names that are too long to pack for as long as they are in use.
class LabelPool {
 public:
  /// A long name that is not in use gives a label that nothing has.
  PackedLabel find(const std::string& name) const;
  PackedLabel find(const Label& label) const {
    return label.is_integer() ? PackedLabel{label.integer()} : find(label.str());
  }

  /// As `find`, for a label that is in use until `release`.
  PackedLabel acquire(const Label& label);
  void release(PackedLabel label);
  Label unpack(PackedLabel label) const;

 private:
  struct Name {
    std::string text;
    int64_t uses = 0;
  };

  std::unordered_map<std::string, int64_t> codes_;
  std::unordered_map<int64_t, Name> names_;
  int64_t next_code_ = 0;
};

}  // namespace tensordict::detail
