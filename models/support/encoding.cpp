#include <tensordict/core/io/files.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/support/encoding.h>

#include <algorithm>
#include <array>
#include <optional>

namespace tensordict::detail {
namespace {

constexpr char32_t kLastCodePoint = 0x10FFFF;

bool is_surrogate(char32_t code) { return code >= 0xD800 && code <= 0xDFFF; }

/// Calls `take` with each code point.
template <class Take>
void walk_utf8(std::string_view text, std::string_view source, Take take) {
  constexpr std::array<char32_t, 5> kSmallest{0, 0, 0x80, 0x800, 0x10000};
  for (std::size_t at = 0; at < text.size();) {
    const auto lead = static_cast<unsigned char>(text[at]);
    const std::size_t length = lead < 0x80   ? 1
                               : lead < 0xC0 ? 0
                               : lead < 0xE0 ? 2
                               : lead < 0xF0 ? 3
                               : lead < 0xF8 ? 4
                                             : 0;
    char32_t code = length == 1 ? lead : lead & (0x7FU >> length);
    bool sound = length > 0 && at + length <= text.size();
    for (std::size_t i = 1; sound && i < length; ++i) {
      const auto next = static_cast<unsigned char>(text[at + i]);
      sound = (next & 0xC0U) == 0x80;
      code = code << 6U | (next & 0x3FU);
    }
    if (!sound || code < kSmallest[length] || code > kLastCodePoint || is_surrogate(code) || code == 0) {
      fail<IoError>(source, ":", std::ranges::count(text.substr(0, at), '\n') + 1,
                    ": this line is not UTF-8 or UTF-16 text; save it as UTF-8");
    }
    take(code);
    at += length;
  }
}

std::string from_utf16(std::string_view bytes, bool big_endian, std::string_view source) {
  const auto unit = [&](std::size_t at) -> char32_t {
    return static_cast<unsigned char>(bytes[at + (big_endian ? 0 : 1)]) * 256U +
           static_cast<unsigned char>(bytes[at + (big_endian ? 1 : 0)]);
  };
  std::u32string text;
  for (std::size_t at = 0; at < bytes.size(); at += 2) {
    char32_t code = at + 1 < bytes.size() ? unit(at) : 0;
    if (code >= 0xD800 && code < 0xDC00 && at + 3 < bytes.size() && (unit(at + 2) & 0xFC00U) == 0xDC00) {
      at += 2;
      code = 0x10000 + ((code - 0xD800) << 10U) + (unit(at) - 0xDC00);
    }
    if (code == 0 || is_surrogate(code)) {
      fail<IoError>(source, ":", std::ranges::count(text, U'\n') + 1,
                    ": this line is not UTF-16 text; save it as UTF-8");
    }
    text += code;
  }
  return encode_utf8(text);
}

/// Whether the bytes are big-endian UTF-16; nothing if they are not UTF-16. Text has no zero bytes otherwise.
std::optional<bool> utf16_order(std::string_view bytes) {
  if (bytes.size() < 2) return std::nullopt;
  if (bytes.starts_with("\xFE\xFF") || (bytes[0] == 0 && bytes[1] != 0)) return true;
  if (bytes.starts_with("\xFF\xFE") || (bytes[0] != 0 && bytes[1] == 0)) return false;
  return std::nullopt;
}

}  // namespace

std::string read_text_file(const std::filesystem::path& path, std::size_t limit) {
  std::string bytes = read_file(path, limit);
  if (const std::optional<bool> big_endian = utf16_order(bytes)) bytes = from_utf16(bytes, *big_endian, path.string());
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  std::string text;
  text.reserve(bytes.size());
  for (std::size_t at = bytes.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0; at < bytes.size(); ++at) {
    if (bytes[at] == '\r' && bytes[at + 1] == '\n') continue;
    text += bytes[at] == '\r' ? '\n' : bytes[at];
  }
  walk_utf8(text, path.string(), [](char32_t) {});
  return text;
}

std::u32string decode_utf8(std::string_view text, std::string_view source) {
  std::u32string codes;
  walk_utf8(text, source, [&](char32_t code) { codes += code; });
  return codes;
}

std::string encode_utf8(std::u32string_view text) {
  constexpr std::array<unsigned, 4> kLead{0x00, 0xC0, 0xE0, 0xF0};
  std::string bytes;
  for (const char32_t code : text) {
    const unsigned trailing = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
    bytes += static_cast<char>(kLead[trailing] | code >> (6 * trailing));
    for (unsigned i = trailing; i-- > 0;) bytes += static_cast<char>(0x80U | (code >> (6 * i) & 0x3FU));
  }
  return bytes;
}

}  // namespace tensordict::detail
