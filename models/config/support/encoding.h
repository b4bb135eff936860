#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

namespace tensordict::detail {

/// Reads a text file block by block, as UTF-8 with "\n" and without a byte-order mark.
class TextReader {
 public:
  /// `encoding` is the value of `data.encoding`: "auto" for UTF-8 or UTF-16, or a name that iconv knows. A byte-order
  /// mark overrides it. Leave it empty for a file whose encoding no field can name. Messages call that field `option`.
  /// Throws IoError if the file has more than `limit` bytes, or if the encoding is unknown.
  TextReader(const std::filesystem::path& path, std::size_t limit, const std::string& encoding = {},
             std::string_view option = "data.encoding");
  TextReader(const TextReader&) = delete;
  TextReader& operator=(const TextReader&) = delete;
  ~TextReader();

  /// Appends the next block to `text`; false at the end. Throws IoError, naming the line, for what is not text.
  bool read(std::string& text);
  /// About as many bytes as the whole text will have, or more; 0 for a pipe.
  std::size_t expected_size() const;
  bool has_byte_order_mark() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// All that a TextReader gives.
std::string read_text_file(const std::filesystem::path& path, std::size_t limit, const std::string& encoding = {});

/// Whether a regular file without a byte-order mark is UTF-8 and more than ASCII, which other encodings hardly ever
/// are.
bool is_evidently_utf8(const std::filesystem::path& path);

/// Throws IoError, naming `source` and the line, if `text` is not UTF-8.
std::u32string decode_utf8(std::string_view text, std::string_view source);
std::string encode_utf8(std::u32string_view text);

}  // namespace tensordict::detail
