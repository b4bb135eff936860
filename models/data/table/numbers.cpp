#include <tensordict/core/support/message.h>
#include <tensordict/models/config/document.h>
#include <tensordict/models/data/table/csv.h>
#include <tensordict/models/data/table/numbers.h>

#include <charconv>
#include <string>

namespace tensordict::detail {
namespace {

char other_mark(char mark) { return mark == '.' ? ',' : '.'; }
const char* mark_name(char mark) { return mark == '.' ? "point" : "comma"; }

std::optional<double> read_plain(std::string_view text) {
  double value = 0;
  const auto [end, error] = std::from_chars(std::to_address(text.begin()), std::to_address(text.end()), value);
  if (error != std::errc() || end != std::to_address(text.end()) || !std::isfinite(value)) return std::nullopt;
  return value;
}

bool take_prefix(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

/// Moves the digits at the start of `text` to `plain`, and counts them.
std::size_t take_digits(std::string_view& text, std::string& plain) {
  std::size_t count = 0;
  while (count < text.size() && text[count] >= '0' && text[count] <= '9') ++count;
  plain += text.substr(0, count);
  text.remove_prefix(count);
  return count;
}

bool take_separator(std::string_view& text, char mark) {
  const char other = other_mark(mark);
  return take_prefix(text, {&other, 1}) || take_prefix(text, " ") || take_prefix(text, "'") ||
         take_prefix(text, "\u00A0") || take_prefix(text, "\u202F") || take_prefix(text, "\u2019");
}

}  // namespace

std::optional<double> read_number(std::string_view text, char mark) {
  if (const std::optional<double> value = mark == '.' ? read_plain(text) : std::nullopt) return value;
  std::string plain;
  if (take_prefix(text, "-") || take_prefix(text, "\u2212")) {
    plain = "-";
  } else {
    take_prefix(text, "+");
  }
  const bool starts_with_zero = text.starts_with('0');
  const std::size_t lead = take_digits(text, plain);
  while (lead >= 1 && lead <= 3 && !starts_with_zero && take_separator(text, mark)) {
    if (take_digits(text, plain) != 3) return std::nullopt;
  }
  if (take_prefix(text, {&mark, 1})) take_digits(text, plain += '.');
  if (!text.empty() && text[0] != 'e' && text[0] != 'E') return std::nullopt;
  return read_plain(plain += text);
}

void NumberReader::learn(std::string_view cell, int64_t line) {
  if (mark_) return;
  const bool with_point = read_number(cell, '.').has_value();
  if (with_point == read_number(cell, ',').has_value()) return;
  mark_ = with_point ? '.' : ',';
  settled_on_ = line;
}

double NumberReader::read_any(std::string_view cell, int64_t line) {
  const bool is_open = !mark_ && cell.find_first_of(".,") != std::string_view::npos;
  if (is_open) learn(cell, line);
  const std::optional<double> value = read_number(cell, mark());
  if (value && is_open && !mark_) {
    // Where commas part the cells, the point is the usual mark.
    if (delimiter_ != ',' || cell.find(',') != std::string_view::npos) {
      fail<IoError>(quote(cell), " could be ", spell_number(*value), " or ", spell_number(*read_number(cell, ',')),
                    "; set data.decimal to point for the first, or to comma");
    }
    mark_ = '.';
    settled_on_ = line;
  }
  if (value || !read_number(cell, other_mark(mark()))) return value.value_or(NAN);
  fail<IoError>(quote(cell), " is no number with a decimal ", mark_name(mark()), ", which ",
                settled_on_ > 0 ? c10::str("line ", settled_on_, " has; correct one, or set data.decimal")
                                : "data.decimal asks for");
}

}  // namespace tensordict::detail
