#include <tensordict/core/support/message.h>
#include <tensordict/models/data/table/moments.h>
#include <tensordict/models/data/table/numbers.h>
#include <tensordict/models/data/table/timeline.h>

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <set>

namespace tensordict::detail {
namespace {

template <DateOrder kOrder>
double read_date_in(std::string_view cell) {
  return read_date(cell, kOrder);
}

double read_elapsed(std::string_view cell) {
  const char mark = cell.find(',') == std::string_view::npos ? '.' : ',';
  const double plain = read_short_number(cell, mark);
  return std::isnan(plain) ? read_number(cell, mark).value_or(NAN) : plain;
}

double read_time_of_day(std::string_view cell) {
  return cell.find(':') == std::string_view::npos ? 3600 * read_elapsed(cell) : read_clock(cell);
}

bool is_name_of_time(const std::string& name) { return name == "time" || name == "timestamp" || name == "date"; }

bool is_name_of_step(const std::string& name) {
  static const std::set<std::string> kNames{"t", "step", "second", "minute", "hour", "day", "week", "month", "year"};
  return kNames.contains(name);
}

}  // namespace

Timeline::Timeline(const TableFile& file, const TableFormat& format) : file_(&file), format_(&format) {
  if (format.time != "auto") named_ = file.header().find({format.time}, file.name())[0];
}

void Timeline::choose(Cells first) {
  constexpr std::size_t kMostReadings = 8;
  const std::vector<std::string>& names = file_->header().folded;
  for (std::size_t place = 0; place < names.size() && readings_.size() < kMostReadings; ++place) {
    const std::string_view cell = trim_blanks(first[place]);
    if (!clock_ && (names[place] == "hour" || !std::isnan(read_clock(cell)))) clock_ = place;
    if (named_ && place != *named_) continue;
    const auto offer = [&](double (*read)(std::string_view), bool is_date) {
      if (!std::isnan(read(cell))) readings_.push_back({place, read, is_date});
    };
    offer(read_date_in<DateOrder::YearFirst>, true);
    offer(read_date_in<DateOrder::DayFirst>, true);
    offer(read_date_in<DateOrder::MonthFirst>, true);
    // A number that the model reads may be a duration.
    const bool is_used = std::ranges::count(file_->places(), place) > 0;
    if (!named_ && (is_used || !(is_name_of_time(names[place]) || is_name_of_step(names[place])))) continue;
    offer(read_elapsed, false);
    offer(read_compact_date, false);
  }
  // Beside a date, a number is a part of it or only counts the rows.
  if (std::ranges::any_of(readings_, &Reading::is_date)) std::erase_if(readings_, std::not_fn(&Reading::is_date));
}

void Timeline::add(Cells cells, int64_t line) {
  if (!std::exchange(has_chosen_, true)) choose(cells);
  for (auto reading = readings_.begin(); reading != readings_.end();) {
    const std::string_view cell = trim_blanks(cells[reading->place]);
    double time = reading->read(cell);
    if (std::isnan(time) && !cell.empty() && std::ranges::count(format_->na, fold_name(cell), fold_name) == 0) {
      reading = readings_.erase(reading);
      continue;
    }
    if (clock_ && reading->is_date && cell.find(':') == std::string_view::npos) {
      time += read_time_of_day(trim_blanks(cells[*clock_]));
    }
    (reading++)->times.push_back(time);
  }
  if (named_ && readings_.empty()) {
    fail<IoError>(file_->name(), ":", line, ": column ", quote(format_->time),
                  " of data.time must hold only numbers, or only dates such as 2025-01-31 09:30");
  }
}

std::optional<Timeline::Fault> Timeline::find_fault(const std::vector<double>& times,
                                                    const std::vector<std::size_t>& rows, const TableColumns& table) {
  struct Move {
    std::size_t from;
    std::size_t to;
    double step;  // for each row between them
  };
  std::vector<Move> moves;
  std::optional<std::size_t> last;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    if (std::isnan(times[rows[i]])) continue;
    if (last) {
      moves.push_back({rows[*last], rows[i], (times[rows[i]] - times[rows[*last]]) / static_cast<double>(i - *last)});
    }
    last = i;
  }
  if (moves.empty()) return std::nullopt;
  const auto fault = [&](const Move& move, const std::string& relation, const char* remedy) {
    return Fault{move.to, c10::str(relation, " line ", table.lines[move.from], "; ", remedy)};
  };
  for (const Move& move : moves) {
    if (move.step < 0) return fault(move, "before", "sort the rows from the earliest on");
    if (move.step == 0) return fault(move, "at the time of", "delete one, or set data.group to tell series apart");
  }
  std::vector<double> steps(moves.size());
  std::ranges::transform(moves, steps.begin(), &Move::step);
  const auto usual = steps.begin() + (std::ssize(steps) - 1) / 2;
  std::ranges::nth_element(steps, usual);
  // Rounding allows for months of unlike lengths, and for a clock that jitters.
  const auto odd = std::ranges::find_if(moves, [&](const Move& move) { return std::round(move.step / *usual) != 1; });
  if (odd == moves.end()) return std::nullopt;
  return fault(*odd, fmt::format("{:.3g} usual steps after", odd->step / *usual),
               "give each step one row, with empty cells if it is missing");
}

bool Timeline::is_no_time(const Reading& reading, const std::vector<std::vector<std::size_t>>& groups) const {
  if (named_) return false;
  const bool may_cycle = !reading.is_date && !is_name_of_time(file_->header().folded[reading.place]);
  bool varies = false;
  for (const std::vector<std::size_t>& rows : groups) {
    std::vector<double> known;
    for (const std::size_t row : rows) {
      if (!std::isnan(reading.times[row])) known.push_back(reading.times[row]);
    }
    std::ranges::sort(known);
    if (may_cycle && std::ranges::adjacent_find(known) != known.end()) return true;
    varies |= !known.empty() && known.front() != known.back();
  }
  return !varies;
}

void Timeline::check(const TableColumns& table) const {
  if (readings_.empty()) return;
  std::vector<std::vector<std::size_t>> groups(table.groups.empty() ? 1 : std::ranges::max(table.groups) + 1);
  for (std::size_t row = 0; row < table.lines.size(); ++row) {
    groups[table.groups.empty() ? 0 : table.groups[row]].push_back(row);
  }
  const auto first_fault = [&](const std::vector<double>& times) -> std::optional<Fault> {
    for (const std::vector<std::size_t>& rows : groups) {
      if (auto fault = find_fault(times, rows, table)) return fault;
    }
    return std::nullopt;
  };
  std::optional<Fault> latest;  // The reading that holds longest is the likeliest.
  std::size_t place = 0;
  for (const Reading& reading : readings_) {
    std::optional<Fault> fault = first_fault(reading.times);
    if (fault && is_no_time(reading, groups)) continue;
    std::vector<double> weekdays(fault && reading.read != read_elapsed ? reading.times.size() : 0);
    std::transform(reading.times.begin(), reading.times.begin() + std::ssize(weekdays), weekdays.begin(),
                   weekdays_until);
    const auto count_missing = [](const std::vector<double>& times) {
      return std::ranges::count_if(times, [](double time) { return std::isnan(time); });
    };
    if (!weekdays.empty() && count_missing(weekdays) == count_missing(reading.times)) {
      const std::optional<Fault> other = first_fault(weekdays);
      if (!other || other->row > fault->row) fault = other;
    }
    if (!fault) return;
    if (latest && latest->row >= fault->row) continue;
    latest = fault;
    place = reading.place;
  }
  if (!latest) return;
  fail<IoError>(file_->name(), ":", table.lines[latest->row], ": by column ", quote(file_->header().names[place]),
                ", this row of the series is ", latest->text,
                ". If the rows are the steps whatever that column says, set data.time=none");
}

}  // namespace tensordict::detail
