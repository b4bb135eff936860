#include <tensordict/core/support/message.h>
#include <tensordict/core/support/text.h>
#include <tensordict/models/data/table/totals.h>

#include <array>
#include <cmath>

namespace tensordict::detail {
namespace {

/// "Total", "SUM:", "Grand total" and "North Total", but not "Total eclipse".
bool is_total_label(std::string_view cell) {
  static constexpr auto kWords =
      std::to_array<std::string_view>({"total", "totals", "subtotal", "totale", "totaal", "sum", "summe", "somme",
                                       "suma", "gesamt", "average", "mean"});
  if (cell.ends_with(':')) cell.remove_suffix(1);
  // This rules out numbers and dates at once.
  if (cell.size() < 3 || cell.back() < 'A') return false;
  const auto ends_in = [&](std::string_view word) {
    return cell.size() >= word.size() && std::ranges::equal(cell.substr(cell.size() - word.size()), word, {},
                                                            [](char letter) { return letter | ' '; });
  };
  return ends_in(" total") || std::ranges::any_of(kWords, [&](std::string_view word) {
           return cell.size() == word.size() && ends_in(word);
         });
}

/// Whether the last of a column's numbers is the sum of enough smaller ones to rule out chance.
template <class T>
bool ends_in_sum(const at::Tensor& column) {
  constexpr int64_t kFewestTerms = 5;
  constexpr double kRounding = 1e-6;
  const auto cells = column.accessor<const T, 1>();
  const auto last = static_cast<double>(cells[cells.size(0) - 1]);
  double sum = 0;
  int64_t terms = 0;
  for (int64_t row = 0; row + 1 < cells.size(0); ++row) {
    const auto value = static_cast<double>(cells[row]);
    if (std::isnan(value) || value == static_cast<double>(kMissingInteger) || value == 0) continue;
    if (!(2 * std::abs(value) < std::abs(last))) return false;
    sum += value;
    ++terms;
  }
  return terms >= kFewestTerms && std::abs(sum - last) <= kRounding * std::abs(last);
}

[[noreturn]] void refuse_total(const TableFile& file, int64_t line, const std::string& sign) {
  fail<IoError>(file.name(), ":", line, ": this row looks like a total of others, since ", sign,
                "; delete it, or set data.totals=keep if it is data");
}

}  // namespace

void TotalsSearch::see(const TableFile& file) {
  const Cells cells = file.cells();
  const auto label = std::ranges::find_if_not(cells, &std::string_view::empty);
  if (label == cells.end() || !is_total_label(*label)) return;
  if (first_) {
    ++first_->count;
  } else {
    first_ = Labelled{file.line(), static_cast<std::size_t>(label - cells.begin()), std::string(*label)};
  }
}

void TotalsSearch::check_row(const TableFile& file) const {
  if (first_ && first_->line == file.line()) refuse_total(file, first_->line, "it starts with " + quote(first_->label));
}

void TotalsSearch::check(const TableFile& file, const TableFormat& format, const TableColumns& table) const {
  bool is_category = false;
  auto place = file.places().begin();
  for (std::size_t i = 0; i < format.entries.size(); ++i) {
    const TableEntry& entry = format.entries[i];
    for (int64_t column = 0; column < std::ssize(entry.columns); ++column, ++place) {
      if (entry.schema.sort == EntrySchema::Sort::Category) {
        // As an eclipse is total, or a grade average.
        is_category |= first_ && *place == first_->place && first_->label.find(' ') == std::string::npos &&
                       (first_->count > 1 || entry.is_inherited);
        continue;
      }
      const at::Tensor values = entry.is_list ? table.values[i].select(1, column) : table.values[i];
      if (values.is_floating_point() ? ends_in_sum<float>(values) : ends_in_sum<int64_t>(values)) {
        refuse_total(file, table.lines.back(), "its " + quote(entry.columns[column]) + " is the sum of those above");
      }
    }
  }
  if (first_ && !is_category) refuse_total(file, first_->line, "it starts with " + quote(first_->label));
}

}  // namespace tensordict::detail
