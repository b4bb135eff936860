#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string_view>

namespace tensordict::detail {

/// The number that `text` spells as up to 15 digits around a `mark`, as nearly all cells do; or else NaN. Both sides of
/// the division are exact, so the result is that of `read_number`, in a fraction of its time.
inline double read_short_number(std::string_view text, char mark) {
  static constexpr std::array kTens{1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14};
  const std::size_t sign = text.starts_with('-') ? 1 : 0;
  text.remove_prefix(sign);
  if (text.empty() || text.size() > kTens.size()) return NAN;
  int64_t digits = 0;
  std::size_t at = 0;
  const auto take_run = [&] {
    for (; at < text.size() && text[at] >= '0' && text[at] <= '9'; ++at) digits = 10 * digits + (text[at] - '0');
  };
  take_run();
  if (at == 0 || (at < text.size() && text[at] != mark)) return NAN;
  if (at < text.size()) ++at;
  const std::size_t decimals = text.size() - at;
  take_run();
  return at < text.size() ? NAN : static_cast<double>(digits * (1 - 2 * static_cast<int64_t>(sign))) / kTens[decimals];
}

/// The finite number that `text` spells with `mark` ('.' or ',') before its decimals. Its thousands may be set apart by
/// the other mark, a space or an apostrophe.
std::optional<double> read_number(std::string_view text, char mark);

/// Reads the numbers of one file, all of which have the same decimal mark.
class NumberReader {
 public:
  /// `mark` is nothing if the numbers are to tell it.
  NumberReader(std::optional<char> mark, char delimiter) : mark_(mark), delimiter_(delimiter) {}

  /// Settles the mark if it is open, and `cell` is a number under only one.
  void learn(std::string_view cell, int64_t line);
  /// NaN if `cell` is no number under either mark.
  /// Throws IoError, without a place, if it is one only under the other mark, or could be either of two.
  double read(std::string_view cell, int64_t line) {
    const double plain = mark_ ? read_short_number(cell, *mark_) : NAN;
    return std::isnan(plain) ? read_any(cell, line) : plain;
  }
  /// The mark that suits the file, as far as it has been read.
  char mark() const { return mark_.value_or('.'); }

 private:
  double read_any(std::string_view cell, int64_t line);

  std::optional<char> mark_;
  char delimiter_;
  int64_t settled_on_ = 0;  // the line, unless the mark was given
};

}  // namespace tensordict::detail
