#include <tensordict/core/support/message.h>
#include <tensordict/models/data/tokenizer/pattern.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <cctype>

namespace tensordict::detail {
namespace {

PCRE2_SPTR units(std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

auto room_for_match() {
  return std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)>(pcre2_match_data_create(1, nullptr),
                                                                             &pcre2_match_data_free);
}

std::shared_ptr<pcre2_code> compile_pattern(std::string_view expression) {
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code = pcre2_compile(units(expression), expression.size(), PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE,
                                   &error, &offset, nullptr);
  if (code == nullptr) {
    std::array<PCRE2_UCHAR, 256> cause{};
    pcre2_get_error_message(error, cause.data(), cause.size());
    fail<IoError>("the pattern ", quote(expression),
                  " is not supported (it takes PCRE2 10.40 or newer): ", reinterpret_cast<const char*>(cause.data()));
  }
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);  // Without a JIT, matching is only slower.
  return {code, &pcre2_code_free};
}

bool is_ascii_sign(char byte) { return std::ispunct(static_cast<unsigned char>(byte)) != 0; }

// Lets through only what means the same to both libraries.
std::string for_pcre2(std::string_view expression) {
  std::string result;
  bool in_set = false;
  for (std::string_view rest = expression; !rest.empty();) {
    const auto starts_with_any = [&](std::initializer_list<std::string_view> starts) {
      return std::ranges::any_of(starts, [&](std::string_view start) { return rest.starts_with(start); });
    };
    std::size_t size = 1;
    bool is_shared = true;
    if (starts_with_any({"\\p{", "\\P{"})) {
      size = std::min(rest.find('}'), rest.size() - 1) + 1;
    } else if (rest[0] == '\\' && rest.size() > 1) {
      size = 2;
      is_shared = is_ascii_sign(rest[1]) || std::string_view("sSdDrntf").find(rest[1]) != std::string_view::npos;
    } else if (in_set) {
      is_shared = !starts_with_any({"[", "&&"});
      in_set = rest[0] != ']';
    } else {
      is_shared = !starts_with_any({"}+", "{,", "(*", "(?"}) || starts_with_any({"(?:", "(?i:", "(?!", "(?=", "(?<"});
      in_set = rest[0] == '[';
    }
    if (!is_shared) {
      fail<IoError>("the pattern ", quote(expression), " is not supported, for its ", quote(rest.substr(0, 2)));
    }
    // PCRE2's \s also takes U+180E.
    const std::string_view part = rest.substr(0, size);
    result += part == "\\s" ? "\\p{White_Space}" : part == "\\S" ? "\\P{White_Space}" : part;
    rest.remove_prefix(size);
  }
  return result;
}

}  // namespace

void check_utf8(std::string_view text) {
  static const std::shared_ptr<pcre2_code> anything = compile_pattern("");
  if (!text.empty() &&
      pcre2_match(anything.get(), units(text), text.size(), 0, 0, room_for_match().get(), nullptr) < 0) {
    fail<ConfigError>("the text is not UTF-8");
  }
}

WordPattern::WordPattern(std::string_view expression) : code_(compile_pattern(for_pcre2(expression))) {
  uint32_t may_be_empty = 0;
  pcre2_pattern_info(static_cast<const pcre2_code*>(code_.get()), PCRE2_INFO_MATCHEMPTY, &may_be_empty);
  if (may_be_empty != 0)
    fail<IoError>("the pattern ", quote(expression), " is not supported: it matches an empty text");
}

WordPattern WordPattern::literal(std::string_view text) {
  std::string escaped;
  for (const char byte : text) {
    if (is_ascii_sign(byte)) escaped += '\\';
    escaped += byte;
  }
  return WordPattern(escaped);
}

void WordPattern::split(std::string_view text, bool keep_gaps, const TakeText& take) const {
  const auto match = room_for_match();
  for (std::size_t start = 0; start < text.size();) {
    const int status = pcre2_match(static_cast<const pcre2_code*>(code_.get()), units(text), text.size(), start,
                                   PCRE2_NO_UTF_CHECK, match.get(), nullptr);
    const bool found = status != PCRE2_ERROR_NOMATCH;
    if (found && status < 0) fail<Error>("tokenizer: PCRE2 failed with code ", status, " at byte ", start);
    const std::size_t begin = found ? pcre2_get_ovector_pointer(match.get())[0] : text.size();
    const std::size_t end = found ? pcre2_get_ovector_pointer(match.get())[1] : text.size();
    if (keep_gaps && begin > start) take(text.substr(start, begin - start));
    if (found) take(text.substr(begin, end - begin));
    start = end;
  }
}

}  // namespace tensordict::detail
