// The sample task: dates as people write them.

#include <tensordict/core/support/hash.h>
#include <tensordict/models/data/text/pair_file.h>

#include <spdlog/fmt/fmt.h>

#include <array>
#include <chrono>

namespace tensordict::detail {
namespace {

std::string spell(int year, unsigned month, unsigned day, std::uint64_t choice) {
  constexpr std::array<std::string_view, 12> kMonths{"January",   "February", "March",    "April",
                                                     "May",       "June",     "July",     "August",
                                                     "September", "October",  "November", "December"};
  constexpr std::array<std::string_view, 4> kEndings{"th", "st", "nd", "rd"};
  const std::string_view name = kMonths[month - 1];
  const std::string_view ending = kEndings[day / 10 == 1 || day % 10 > 3 ? 0 : day % 10];
  switch (choice % 8) {
    case 0:
      return fmt::format("{} {} {}", day, name, year);
    case 1:
      return fmt::format("{} {}, {}", name, day, year);
    case 2:
      return fmt::format("{} {} {}", day, name.substr(0, 3), year);
    case 3:
      return fmt::format("{} {}, {}", name.substr(0, 3), day, year);
    case 4:
      return fmt::format("{}{} of {} {}", day, ending, name, year);
    case 5:
      return fmt::format("{} {}{}, {}", name, day, ending, year);
    case 6:
      return fmt::format("{:02}.{:02}.{}", day, month, year);
    default:
      return fmt::format("{}/{:02}/{:02}", year, month, day);
  }
}

}  // namespace

std::vector<Pair> date_pairs() {
  using std::chrono::January;
  using std::chrono::sys_days;
  std::vector<Pair> pairs;
  for (sys_days today = January / 1 / 1900; today < sys_days(January / 1 / 2100); today += std::chrono::days(1)) {
    const std::chrono::year_month_day date(today);
    const auto year = static_cast<int>(date.year());
    const auto month = static_cast<unsigned>(date.month());
    const auto day = static_cast<unsigned>(date.day());
    pairs.push_back({spell(year, month, day, mix_bits(pairs.size())), fmt::format("{}-{:02}-{:02}", year, month, day)});
  }
  return pairs;
}

}  // namespace tensordict::detail
