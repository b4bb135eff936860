#include <tensordict/core/support/message.h>
#include <tensordict/models/data/held_out.h>
#include <tensordict/models/data/sources.h>
#include <tensordict/models/data/table/rows.h>

#include <ATen/ATen.h>

#include <cmath>

namespace tensordict::detail {
namespace {

bool is_gap(float value) { return std::isnan(value); }
bool is_gap(int64_t value) { return value == kMissingInteger; }

/// Calls `action` with the elements of an entry.
template <class Action>
auto with_cells(const at::Tensor& values, const Action& action) {
  return values.is_floating_point() ? action(std::span(values.data_ptr<float>(), values.numel()))
                                    : action(std::span(values.data_ptr<int64_t>(), values.numel()));
}

/// Whether each row lacks a cell.
std::vector<bool> find_gaps(const at::Tensor& values) {
  std::vector<bool> gaps(values.size(0));
  with_cells(values, [&](auto cells) {
    for (std::size_t i = 0; i < cells.size(); ++i) {
      if (is_gap(cells[i])) gaps[i / (cells.size() / gaps.size())] = true;
    }
  });
  return gaps;
}

}  // namespace

TableRows::TableRows(const std::filesystem::path& path, TableFormat format, double share, const Warn& warn,
                     std::optional<int64_t> seed)
    : file_(path.string()), format_(std::move(format)), columns_(read_columns(path, format_)) {
  std::vector<std::vector<bool>> gaps;  // for each entry, where rows are dropped
  for (std::size_t i = 0; i < format_.entries.size(); ++i) {
    const Window window = format_.entries[i].window.value_or(Window());
    reach_ = {std::min(reach_.first, window.first), std::max(reach_.last, window.last)};
    if (format_.missing == TableFormat::Missing::Error) continue;
    const bool drops = format_.missing_in(format_.entries[i]) == TableFormat::Missing::Drop;
    gaps.push_back(drops ? find_gaps(columns_.values[i]) : std::vector<bool>(columns_.lines.size()));
  }
  const std::vector<Group> groups = arrange(share, gaps);
  for (std::size_t i = 0; seed && i < groups.size(); ++i) {
    int64_t* const order = order_.data_ptr<int64_t>();
    move_random_to_end({order + groups[i].start, order + groups[i].stop}, groups[i].stop - groups[i].cut, *seed);
  }
  list_examples(groups, gaps);

  int64_t dropped = 0;
  int64_t first = 0;
  for (std::size_t row = 0; row < columns_.lines.size() && !gaps.empty(); ++row) {
    if (std::ranges::any_of(gaps, [&](const auto& of_entry) { return of_entry[row]; }) && dropped++ == 0) {
      first = columns_.lines[row];
    }
  }
  if (dropped > 0) {
    warn(c10::str(path.string(), ": left out ", dropped, " of ", columns_.lines.size(),
                  " rows for a missing cell, the first on line ", first));
  }
  for (std::size_t i = 0; i < format_.entries.size(); ++i) {
    if (format_.missing_in(format_.entries[i]) != TableFormat::Missing::Mean) continue;
    if (const int64_t filled = fill(i, groups, path.string())) {
      filled_.push_back(i);
      warn(c10::str(path.string(), ": filled ", filled, filled == 1 ? " missing cell" : " missing cells", " of ",
                    quote_key(format_.entries[i].key), " with the training mean"));
    }
  }
}

std::vector<TableRows::Group> TableRows::arrange(double share, const std::vector<std::vector<bool>>& gaps) {
  order_ = at::empty({std::ssize(columns_.lines)}, at::kLong);
  auto* const order = order_.data_ptr<int64_t>();
  // In a series a dropped row keeps its place, so that no window closes over it.
  const bool keeps_places = format_.has_windows();
  int64_t count = 0;
  for (int64_t row = 0; row < std::ssize(columns_.lines); ++row) {
    if (keeps_places || std::ranges::none_of(gaps, [&](const auto& of_entry) { return of_entry[row]; }))
      order[count++] = row;
  }
  order_ = order_.narrow(0, 0, count);
  const auto group_of = [&](int64_t row) { return columns_.groups.empty() ? 0 : columns_.groups[row]; };
  if (!columns_.groups.empty()) std::ranges::stable_sort(order, order + count, {}, group_of);
  std::vector<Group> groups;
  for (int64_t start = 0, stop = 0; start < count; start = stop) {
    while (stop < count && group_of(order[stop]) == group_of(order[start])) ++stop;
    groups.push_back({start, stop - held_out_count(share, stop - start), stop});
  }
  return groups;
}

void TableRows::hold_out_last() {
  auto* const order = order_.data_ptr<int64_t>();
  std::ranges::sort(order, order + order_.numel(), {},
                    [&](int64_t row) { return std::pair(columns_.groups.empty() ? 0 : columns_.groups[row], row); });
}

void TableRows::list_examples(const std::vector<Group>& groups, const std::vector<std::vector<bool>>& gaps) {
  const auto* const order = order_.const_data_ptr<int64_t>();
  const int64_t count = order_.numel();
  std::vector<bool> spoilt(count);
  for (std::size_t i = 0; i < gaps.size(); ++i) {
    const Window window = format_.entries[i].window.value_or(Window());
    for (int64_t gap = 0, next = 0; gap < count; ++gap) {
      if (!gaps[i][order[gap]]) continue;
      for (next = std::max(next, gap - window.last); next <= gap - window.first && next < count; ++next)
        spoilt[next] = true;
    }
  }
  const at::Tensor all = at::empty({count}, at::kLong);
  auto* const examples = all.data_ptr<int64_t>();
  int64_t listed = 0;
  const auto list = [&](int64_t start, int64_t stop) {
    for (int64_t position = start - reach_.first; position + reach_.last < stop; ++position) {
      if (!spoilt[position]) examples[listed++] = position;
    }
  };
  for (const Group& group : groups) list(group.start, group.cut);
  training_ = all.slice(0, 0, listed);
  for (const Group& group : groups) list(group.cut, group.stop);
  held_out_ = all.slice(0, training_.numel(), listed);
}

int64_t TableRows::fill(std::size_t index, const std::vector<Group>& groups, const std::string& file) {
  TableEntry& entry = format_.entries[index];
  if (entry.schema.sort == EntrySchema::Sort::Category) return 0;
  const std::size_t width = entry.columns.size();
  const auto* const order = order_.const_data_ptr<int64_t>();
  std::vector<double>& fills = entry.schema.fills;
  return with_cells(columns_.values[index], [&]<class T>(std::span<T> cells) {
    if (fills.empty()) {
      std::vector<double> sums(width);
      std::vector<double> counts(width);
      for (const Group& group : groups) {
        for (int64_t position = group.start; position < group.cut; ++position) {
          for (std::size_t i = 0; i < width; ++i) {
            const T value = cells[order[position] * width + i];
            sums[i] += is_gap(value) ? 0 : static_cast<double>(value);
            counts[i] += is_gap(value) ? 0 : 1;
          }
        }
      }
      for (std::size_t i = 0; i < width && counts[i] > 0; ++i) fills.push_back(sums[i] / counts[i]);
    }
    int64_t filled = 0;
    for (std::size_t i = 0; i < cells.size(); ++i) {
      if (!is_gap(cells[i])) continue;
      if (i % width >= fills.size()) {
        fail<IoError>(file, ":", columns_.lines[i / width], ": a cell is missing, and column ",
                      quote(entry.columns[fills.size()]), " has no training rows to take a mean from");
      }
      cells[i] = static_cast<T>(std::is_integral_v<T> ? std::round(fills[i % width]) : fills[i % width]);
      ++filled;
    }
    return filled;
  });
}

Specs TableRows::specs() const {
  Specs specs;
  for (std::size_t i = 0; i < format_.entries.size(); ++i) {
    const TableEntry& entry = format_.entries[i];
    Spec& spec = specs[entry.key] = {{}, columns_.values[i].scalar_type(), entry.schema.classes};
    if (entry.window) spec.shape.push_back(entry.window->last - entry.window->first + 1);
    if (entry.is_list) spec.shape.push_back(std::ssize(entry.columns));
  }
  return specs;
}

TensorDict TableRows::batch(const at::Tensor& positions) const {
  TensorDict examples({}, {positions.numel()});
  for (std::size_t i = 0; i < format_.entries.size(); ++i) {
    const std::optional<Window>& window = format_.entries[i].window;
    const at::Tensor covered =
        window ? positions.unsqueeze(1) + at::arange(window->first, window->last + 1, at::kLong) : positions;
    examples.set(format_.entries[i].key, columns_.values[i].index({rows_at(covered)}));
  }
  return examples;
}

std::string TableRows::fingerprint() const {
  Fingerprint fingerprint;
  const auto add = [&](auto values) {
    fingerprint.add({reinterpret_cast<const char*>(values.data()), values.size_bytes()});
  };
  for (const at::Tensor& values : columns_.values) with_cells(values, add);
  add(std::span(columns_.groups));
  return fingerprint.str();
}

}  // namespace tensordict::detail
