#pragma once

// Dates and times of day as tables spell them.

#include <cstdint>
#include <string_view>

namespace tensordict::detail {

constexpr double kSecondsOfDay = 86'400;

enum class DateOrder : std::uint8_t { YearFirst, DayFirst, MonthFirst };

/// The seconds of "9:30", "21:30:05.5", "9:30 PM" or "21:30+01:00" since midnight, in UTC if it has an offset. NaN for
/// any other text.
double read_clock(std::string_view text);
/// The seconds since 1970 of a date such as "2025-01-31", "2025-01" or "31.1.25", which a time of day may follow. NaN
/// for any other text.
double read_date(std::string_view text, DateOrder order);
/// The same for "20250131" and "202501".
double read_compact_date(std::string_view text);

/// Counts only Mondays to Fridays; NaN for a moment on another day.
double weekdays_until(double seconds);

}  // namespace tensordict::detail
