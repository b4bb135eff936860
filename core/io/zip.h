#pragma once

// Zip archives, through libzip. In a build without it, both functions throw an IoError that says so.

#include <cstddef>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace tensordict::detail {

struct ZipMember {
  std::string name;
  std::size_t size;
  /// Fills the buffer with the next bytes. The checksum is checked with the last of them.
  std::function<void(std::span<std::byte>)> read;
};

/// Visits each file in the archive, and returns its comment. Errors do not name `path`.
std::string read_zip(const std::filesystem::path& path, const std::function<void(const ZipMember&)>& visit);

/// A file for `write_zip`, in pieces that are not copied.
struct ZipSource {
  std::string name;
  std::vector<std::string_view> pieces;
};

/// Without compression. Errors do not name `path`.
void write_zip(const std::filesystem::path& path, const std::vector<ZipSource>& files, const std::string& comment);

}  // namespace tensordict::detail
