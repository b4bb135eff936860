#pragma once

#include <tensordict/models/config/fields.h>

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
  std::string delimiter = "auto";
  std::optional<bool> header{};       // if not given, a line of usual column names is one
  std::vector<std::string> names{};   // of the source's and the target's columns, or none
  std::vector<std::size_t> places{};  // the same by position, from 0
  std::string encoding = "auto";
};

Fields pair_format_fields(PairFormat& o);
PairFormat read_pair_format(const Config& config);

/// Reads two columns, separated by tabs, commas or semicolons, as docs/tables.md describes.
/// Passes over blank lines and a title. Throws IoError, naming the line, for anything else.
std::vector<Pair> read_pairs(const std::filesystem::path& path, const PairFormat& format);

/// Every date from 1900 to 2099, once, in one of several spellings, with its ISO form as the target.
std::vector<Pair> date_pairs();

}  // namespace tensordict::detail
