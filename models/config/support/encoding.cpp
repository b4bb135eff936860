#include <tensordict/core/io/files.h>
#include <tensordict/core/io/foreign.h>
#include <tensordict/core/support/message.h>
#include <tensordict/core/support/text.h>
#include <tensordict/models/config/support/encoding.h>
#include <tensordict/models/config/support/paths.h>

#include <fcntl.h>
#include <iconv.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <limits>
#include <optional>

namespace tensordict::detail {
namespace {

using namespace std::string_view_literals;

constexpr std::size_t kBlockBytes = std::size_t{1} << 16;
constexpr const char* kUtf8 = "UTF-8";
constexpr const char* kCodePoints = "UTF-32LE";

}  // namespace

class Converter {
 public:
  Converter(const char* from, const char* to) : handle_(iconv_open(to, from)) {
    if (reinterpret_cast<std::intptr_t>(handle_) == -1) {
      fail<IoError>("unknown encoding ", quote(from),
                    "; `iconv -l` lists the names, such as windows-1252 and utf-16le");
    }
  }
  Converter(const Converter&) = delete;
  Converter& operator=(const Converter&) = delete;
  ~Converter() { iconv_close(handle_); }

  /// Moves `bytes` to the end of `text`, but for a last character that is cut short. False at a sequence that is not
  /// valid. Without bytes, it gives the character that some encodings hold back for an accent.
  template <class String>
  bool convert(std::string_view& bytes, String& text) {
    using Unit = typename String::value_type;
    std::array<Unit, 4096> part;
    int error = 0;
    do {
      char* in = const_cast<char*>(bytes.data());
      char* out = reinterpret_cast<char*>(part.data());
      std::size_t left = bytes.size();
      std::size_t room = sizeof part;
      error = iconv(handle_, left > 0 ? &in : nullptr, &left, &out, &room) == static_cast<std::size_t>(-1) ? errno : 0;
      bytes.remove_prefix(bytes.size() - left);
      text.append(part.data(), part.size() - room / sizeof(Unit));
    } while (error == E2BIG);
    return error == 0 || error == EINVAL;
  }

 private:
  iconv_t handle_;
};

namespace {

struct ByteOrderMark {
  std::string_view bytes;
  const char* encoding;
};

constexpr auto kMarks = std::to_array<ByteOrderMark>({{"\xEF\xBB\xBF", kUtf8},
                                                      {"\xFF\xFE\0\0"sv, "UTF-32LE"},
                                                      {"\0\0\xFE\xFF"sv, "UTF-32BE"},
                                                      {"\xFF\xFE", "UTF-16LE"},
                                                      {"\xFE\xFF", "UTF-16BE"}});

/// Text has no zero bytes otherwise.
const char* unmarked_encoding(std::string_view bytes) {
  if (bytes.size() < 2 || (bytes[0] == 0) == (bytes[1] == 0)) return kUtf8;
  return bytes[0] == 0 ? "UTF-16BE" : "UTF-16LE";
}

bool is_ascii(std::string_view bytes) {
  unsigned char bits = 0;
  for (const char byte : bytes) bits |= static_cast<unsigned char>(byte);
  return bits < 0x80;
}

}  // namespace

struct TextReader::State {
  State(const std::filesystem::path& path, std::size_t limit) : path(path), limit(limit), file(path, O_RDONLY) {}

  /// Appends a block of the file to `bytes`; false at its end.
  bool fetch() {
    const std::size_t had = bytes.size();
    bytes.resize(had + kBlockBytes);
    ssize_t count = 0;
    while ((count = ::read(file.get(), bytes.data() + had, kBlockBytes)) < 0) {
      if (errno != EINTR) fail_on("read", path, errno);
    }
    bytes.resize(had + static_cast<std::size_t>(count));
    check_size(fetched += static_cast<std::size_t>(count));
    return count > 0;
  }

  void check_size(std::size_t count) const {
    if (count > limit) fail<IoError>(path.string(), ": the file is larger than the limit of ", limit, " bytes");
  }

  /// Turns every line ending in `text` from `start` on into "\n".
  void unify_line_endings(std::string& text, std::size_t start) {
    if (!after_return && text.find('\r', start) == std::string::npos) return;
    char* kept = text.data() + start;
    for (const char letter : std::string_view(text).substr(start)) {
      if (letter != '\n' || !after_return) *kept++ = letter == '\r' ? '\n' : letter;
      after_return = letter == '\r';
    }
    text.resize(static_cast<std::size_t>(kept - text.data()));
  }

  std::filesystem::path path;
  std::size_t limit;
  Descriptor file;
  std::size_t size = 0;
  std::size_t fetched = 0;
  std::string bytes;  // fetched, and not yet converted
  std::optional<Converter> converter;
  std::string complaint;
  int64_t line = 1;
  bool is_utf8 = false;
  bool marked = false;
  bool after_return = false;
  bool ended = false;
};

TextReader::TextReader(const std::filesystem::path& path, std::size_t limit, const std::string& encoding,
                       std::string_view option)
    : state_(std::make_unique<State>(path, limit)) {
  State& state = *state_;
  std::error_code error;
  if (const std::uintmax_t size = std::filesystem::file_size(path, error); !error) state.size = size;
  state.check_size(state.size);
  while (state.bytes.size() < 4 && state.fetch()) {
  }
  refuse_foreign_file(path, state.bytes);
  if (state.bytes.starts_with("PK\3\4")) {
    fail<IoError>(path.string(), " is a workbook or another zip archive, not text; save the sheet as \"CSV UTF-8\"");
  }
  const auto* mark = std::ranges::find_if(kMarks, [&](const auto& one) { return state.bytes.starts_with(one.bytes); });
  state.marked = mark != kMarks.end();
  const bool named = !state.marked && !encoding.empty() && encoding != "auto";
  const std::string used = named ? encoding : state.marked ? mark->encoding : unmarked_encoding(state.bytes);
  if (state.marked) state.bytes.erase(0, mark->bytes.size());
  // Each iconv would assume another order.
  if (const std::string lower = ascii_lower(used); lower == "utf-16" || lower == "utf-32") {
    fail<IoError>(path.string(), ": the file has no byte-order mark, so set ", option, " to ", lower, "le or ", lower,
                  "be");
  }
  state.converter.emplace(used.c_str(), kUtf8);
  state.is_utf8 = ascii_lower(used) == "utf-8";
  state.complaint =
      c10::str(": this line is not ", used == kUtf8 && !named ? "UTF-8 or UTF-16" : used, " text; save it as UTF-8",
               encoding.empty() || state.marked ? "" : c10::str(", or name its encoding with ", option));
}

TextReader::~TextReader() = default;

std::size_t TextReader::expected_size() const { return state_->size * (state_->is_utf8 ? 1 : 2); }
bool TextReader::has_byte_order_mark() const { return state_->marked; }

bool TextReader::read(std::string& text) {
  State& state = *state_;
  if (state.ended) return false;
  state.ended = !state.fetch();
  const std::size_t start = text.size();
  std::string_view rest = state.bytes;
  bool sound = true;
  // Checking ASCII with iconv would take longer than all else that is done to a table of numbers.
  if (state.is_utf8 && is_ascii(rest)) {
    text += std::exchange(rest, {});
  } else if (!rest.empty()) {
    sound = state.converter->convert(rest, text);
  }
  if (sound && state.ended) sound = rest.empty() && state.converter->convert(rest, text);
  state.bytes.erase(0, state.bytes.size() - rest.size());
  state.unify_line_endings(text, start);
  const std::size_t zero = text.find('\0', start);
  state.line += std::ranges::count(std::string_view(text).substr(0, zero).substr(start), '\n');
  if (!sound || zero != std::string::npos) fail<IoError>(state.path.string(), ":", state.line, state.complaint);
  return true;
}

std::string read_text_file(const std::filesystem::path& path, std::size_t limit, const std::string& encoding) {
  TextReader reader(path, limit, encoding);
  std::string text;
  text.reserve(reader.expected_size() + 1);  // A caller may end the last line.
  while (reader.read(text)) {
  }
  return text;
}

bool is_evidently_utf8(const std::filesystem::path& path) {
  if (std::error_code ignored; !std::filesystem::is_regular_file(path, ignored)) return false;
  try {
    TextReader reader(path, std::numeric_limits<std::size_t>::max(), kUtf8);
    bool is_plain = true;
    for (std::string block; !reader.has_byte_order_mark() && reader.read(block); block.clear()) {
      is_plain = is_plain && is_ascii(block);
    }
    return !is_plain;
  } catch (const IoError&) {
    return false;
  }
}

std::u32string decode_utf8(std::string_view text, std::string_view source) {
  thread_local Converter converter(kUtf8, kCodePoints);
  std::u32string codes;
  codes.reserve(text.size());
  std::string_view rest = text.substr(0, text.find('\0'));
  const bool whole = rest.size() == text.size();
  if (!converter.convert(rest, codes) || !rest.empty() || !whole) {
    fail<IoError>(source, ":", std::ranges::count(codes, U'\n') + 1,
                  ": this line is not UTF-8 or UTF-16 text; save it as UTF-8");
  }
  return codes;
}

std::string encode_utf8(std::u32string_view text) {
  thread_local Converter converter(kCodePoints, kUtf8);
  std::string_view rest(reinterpret_cast<const char*>(text.data()), text.size() * sizeof(char32_t));
  std::string bytes;
  if (!converter.convert(rest, bytes)) fail<IoError>("the text holds a code point that Unicode does not have");
  return bytes;
}

}  // namespace tensordict::detail
