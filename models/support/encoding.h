#pragma once

#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>

namespace tensordict::detail {

/// A text file as people save it (UTF-8 or UTF-16, with or without a byte-order mark, any line ending), as UTF-8
/// with "\n". Throws IoError, naming the line, if it is in another encoding or longer than `limit` bytes.
std::string read_text_file(const std::filesystem::path& path, std::size_t limit);

/// Throws IoError, naming `source` and the line, if `text` is not UTF-8.
std::u32string decode_utf8(std::string_view text, std::string_view source);
std::string encode_utf8(std::u32string_view text);

}  // namespace tensordict::detail
