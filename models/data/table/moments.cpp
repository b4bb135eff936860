#include <tensordict/models/data/table/moments.h>

#include <algorithm>
#include <chrono>
#include <cmath>

namespace tensordict::detail {
namespace {

/// Takes the parts of a date or a time from the front of a text.
struct MomentText {
  std::string_view rest;

  /// -1 without a digit.
  int number(int most_digits) {
    int value = -1;
    for (; most_digits > 0 && !rest.empty() && rest[0] >= '0' && rest[0] <= '9'; --most_digits) {
      value = 10 * std::max(value, 0) + (rest[0] - '0');
      rest.remove_prefix(1);
    }
    return value;
  }

  bool skip(std::string_view one_of) {
    const bool is_there = !rest.empty() && one_of.find(rest[0]) != std::string_view::npos;
    rest.remove_prefix(is_there ? 1 : 0);
    return is_there;
  }
};

double seconds_of_date(int year, int month, int day) {
  if (year < 1000 || month < 1 || day < 1) return NAN;
  const auto date = std::chrono::year(year) / month / day;
  return date.ok() ? static_cast<double>(std::chrono::sys_days(date).time_since_epoch().count()) * kSecondsOfDay : NAN;
}

}  // namespace

double read_clock(std::string_view text) {
  MomentText parts{text};
  int hour = parts.number(2);
  const int minute = parts.skip(":") ? parts.number(2) : -1;
  double second = parts.skip(":") ? parts.number(2) : 0;
  if (hour < 0 || hour > 24 || minute < 0 || minute > 59 || second < 0) return NAN;
  if (parts.skip(".,")) {
    double unit = 1;
    for (int digit = parts.number(1); digit >= 0; digit = parts.number(1)) second += digit * (unit /= 10);
  }
  parts.skip(" ");
  if (const bool is_late = parts.skip("Pp"); is_late || parts.skip("Aa")) {
    hour = hour % 12 + (is_late ? 12 : 0);
    parts.skip("Mm");
  } else if (const bool is_east = parts.skip("+"); is_east || parts.skip("-")) {
    const int hours = parts.number(2);
    parts.skip(":");
    second -= (is_east ? 60 : -60) * (60 * hours + std::max(parts.number(2), 0));
  }
  return parts.rest.empty() || parts.rest == "Z" || parts.rest == "UTC" ? 3600 * hour + 60 * minute + second : NAN;
}

double read_date(std::string_view text, DateOrder order) {
  constexpr std::string_view kMarks = "-/.";
  const bool starts_with_year = order == DateOrder::YearFirst;
  MomentText parts{text};
  const int first = parts.number(starts_with_year ? 4 : 2);
  // "2025.01" is a number.
  const bool is_month = starts_with_year && text.size() == 7 && text[4] == '-';
  const int second = parts.skip(kMarks) ? parts.number(2) : -1;
  const int third = is_month ? 1 : parts.skip(kMarks) ? parts.number(starts_with_year ? 2 : 4) : -1;
  constexpr int kFirstShortYear = 69;  // as in POSIX
  const int year = third < 0 || third > 99 ? third : third + (third < kFirstShortYear ? 2000 : 1900);
  const double day = starts_with_year               ? seconds_of_date(first, second, third)
                     : order == DateOrder::DayFirst ? seconds_of_date(year, second, first)
                                                    : seconds_of_date(year, first, second);
  return parts.rest.empty() ? day : parts.skip(" T") ? day + read_clock(parts.rest) : NAN;
}

double read_compact_date(std::string_view text) {
  if (text.size() != 6 && text.size() != 8) return NAN;
  MomentText parts{text};
  const int year = parts.number(4);
  const int month = parts.number(2);
  const int day = parts.rest.empty() ? 1 : parts.number(2);
  return parts.rest.empty() ? seconds_of_date(year, month, day) : NAN;
}

double weekdays_until(double seconds) {
  const double days = seconds / kSecondsOfDay + 3;  // 1970 began on a Thursday.
  const double weeks = std::floor(days / 7);
  return days - 7 * weeks < 5 ? days - 2 * weeks : NAN;
}

}  // namespace tensordict::detail
