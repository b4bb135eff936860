#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace tensordict::detail {

struct Pair {
  std::string source;
  std::string target;
  int64_t line = 0;
};

struct PairFormat {
  std::optional<char> delimiter{};  // found from the text if not given
  std::optional<bool> header{};     // if not given, a first line of usual column names is one
};

/// Reads two columns, separated by tabs, commas or semicolons, as docs/training.md describes.
/// Passes over blank lines. Throws IoError, naming the line, for anything else.
std::vector<Pair> read_pairs(const std::filesystem::path& path, const PairFormat& format);

/// Every date from 1900 to 2099, once, in one of several spellings, with its ISO form as the target.
std::vector<Pair> date_pairs();

}  // namespace tensordict::detail
