// From the cells of a table to a tensor for each entry.

#include <tensordict/core/io/json.h>
#include <tensordict/core/support/memory.h>
#include <tensordict/core/support/message.h>
#include <tensordict/core/support/text.h>
#include <tensordict/models/data/sources.h>
#include <tensordict/models/data/table/file.h>
#include <tensordict/models/data/table/numbers.h>
#include <tensordict/models/data/table/timeline.h>
#include <tensordict/models/data/table/totals.h>
#include <tensordict/models/data/tokenizer/normalize.h>

#include <ATen/ATen.h>

#include <bitset>
#include <cmath>

namespace tensordict::detail {
namespace {

constexpr std::size_t kMaxCategories = 100'000;

/// Short enough for a message, and on one line.
std::string show_cell(std::string_view cell) {
  constexpr std::size_t kShown = 60;
  if (cell.size() <= kShown) return dump_json(cell);
  return dump_json(encode_utf8(decode_utf8(cell, "a cell").substr(0, kShown)) + "...");
}

/// A tensor that owns `values`.
template <class T>
at::Tensor adopt_values(std::vector<T>& values) {
  const auto owner = std::make_shared<std::vector<T>>(std::move(values));
  return at::from_blob(owner->data(), {std::ssize(*owner)}, [owner](void*) {}, at::dtype<T>());
}

/// The texts that stand for a missing cell.
class MissingTexts {
 public:
  explicit MissingTexts(const std::vector<std::string>& texts) {
    for (const std::string& text : texts) {
      const auto first = static_cast<unsigned char>(texts_.emplace_back(ascii_lower(text))[0]);
      initials_.set(first).set(first >= 'a' && first <= 'z' ? first - 'a' + 'A' : first);
    }
  }

  bool has(std::string_view cell) const {
    if (cell.empty()) return true;
    return initials_[static_cast<unsigned char>(cell[0])] &&
           std::ranges::count(texts_, ascii_lower(std::string(cell))) > 0;
  }

 private:
  std::vector<std::string> texts_;
  std::bitset<256> initials_;  // rule out nearly every cell at once
};

/// Gives texts their numbers: those of a trained model, or else new ones as they appear. How an accent is encoded makes
/// no difference, unless `is_exact` or the trained model has both forms.
class Numbering {
 public:
  explicit Numbering(bool is_exact = false) : is_exact_(is_exact) {}
  explicit Numbering(const std::vector<std::string>& known) : known_(&known) {
    for (int64_t i = 0; i < std::ssize(known); ++i) {
      numbers_.emplace(known[i], i);
      if (const std::string form = composed(known[i]); !form.empty()) by_composed_.emplace(form, i);
      folded_.emplace(fold_name(known[i]), i);
    }
  }

  /// Throws IoError for a text that the trained model lacks, in any letter case.
  int64_t of(std::string_view text) {
    if (const auto found = numbers_.find(text); found != numbers_.end()) return found->second;
    if (const auto found = aliases_.find(text); found != aliases_.end()) return found->second;
    const std::string form = composed(text);
    if (const auto found = by_composed_.find(form); found != by_composed_.end()) {
      return aliases_.emplace(text, found->second).first->second;
    }
    if (known_ == nullptr) {
      if (!form.empty()) by_composed_.emplace(form, std::ssize(numbers_));
      return numbers_.emplace(text, std::ssize(numbers_)).first->second;
    }
    const std::string folded = fold_name(text);
    if (folded_.count(folded) == 1) return numbers_.emplace(text, folded_.find(folded)->second).first->second;
    if (text.empty()) fail<IoError>("the cell is missing, and none of this column was in training");
    fail<IoError>("training never saw the category ", show_cell(text), suggest(text, *known_));
  }

  std::size_t size() const { return numbers_.size(); }

  /// Sorts the new texts, so that the order of the rows makes no difference, and renumbers `values` to match.
  std::vector<std::string> sort(std::vector<int64_t>& values) const {
    std::vector<std::string> names;
    std::vector<int64_t> ranks(numbers_.size());
    for (const auto& [name, number] : numbers_) {
      ranks[number] = std::ssize(names);
      names.push_back(name);
    }
    for (int64_t& value : values) value = value == kMissingInteger ? value : ranks[value];
    return names;
  }

 private:
  /// Empty for a text that has no other form.
  std::string composed(std::string_view text) const {
    const bool is_plain = std::ranges::all_of(text, [](char byte) { return static_cast<signed char>(byte) >= 0; });
    return is_plain || is_exact_ || !can_normalize() ? std::string() : normalize(text, NormalForm::Composed);
  }

  bool is_exact_ = false;
  const std::vector<std::string>* known_ = nullptr;
  std::map<std::string, int64_t> by_composed_;
  std::map<std::string, int64_t, std::less<>> aliases_;
  std::map<std::string, int64_t, std::less<>> numbers_;
  std::multimap<std::string, int64_t> folded_;
};

/// What the cells of one file have in common.
struct CellRules {
  NumberReader numbers;
  MissingTexts na;
};

/// As in "007" and "01234", which are names and would lose their zeros as numbers.
bool is_padded(std::string_view cell) { return cell.size() > 1 && cell[0] == '0' && cell[1] >= '0' && cell[1] <= '9'; }

/// Whether a whole number is written as `std::to_string` would.
bool is_plain_integer(std::string_view cell) {
  const std::string_view digits = cell.substr(cell.starts_with('-') ? 1 : 0);
  return (!digits.starts_with('0') || cell.size() == 1) &&
         std::ranges::all_of(digits, [](char letter) { return letter >= '0' && letter <= '9'; });
}

/// Collects the values of one entry. One column is of integers until a cell says otherwise.
class EntryReader {
  using Sort = EntrySchema::Sort;

 public:
  EntryReader(TableEntry& entry, CellRules& rules, TableFormat::Missing missing, std::size_t rows)
      : entry_(&entry),
        rules_(&rules),
        missing_(missing),
        sort_(entry.schema.sort),
        numbering_(entry.is_inherited ? Numbering(entry.schema.names) : Numbering()) {
    sort_ == Sort::Real ? reals_.reserve(rows * entry.columns.size()) : integers_.reserve(rows);
  }

  /// Throws IoError, without a place, for a cell that does not fit. `rounding` is null or told of a number.
  void add(std::string_view cell, int64_t line, Rounding* rounding) {
    // Only these can start or end a blank that the splitter leaves.
    if (!cell.empty() &&
        (static_cast<signed char>(cell.front()) <= ' ' || static_cast<signed char>(cell.back()) <= ' ')) {
      cell = trim_blanks(cell);
    }
    if (rules_->na.has(cell)) return add_missing(cell);
    if (sort_ == Sort::Category && entry_->schema.sort == Sort::Category) return add_category(cell);
    const double number = rules_->numbers.read(cell, line);
    const bool is_text = std::isnan(number);
    if (sort_ == Sort::Unknown) {
      sort_ = is_text ? Sort::Category : Sort::Whole;
      first_line_ = line;
    }
    if (is_text != (sort_ == Sort::Category)) fail_mixed(cell);
    is_text ? add_category(cell) : add_number(number, cell);
    if (rounding != nullptr) rounding->add(number);
  }

  /// Completes the schema, and gives up the values.
  at::Tensor finish() {
    if (sort_ == Sort::Whole && std::ranges::any_of(spellings_, is_padded, &Spelling::text)) take_as_categories();
    EntrySchema& schema = entry_->schema;
    schema.sort = sort_ == Sort::Unknown ? Sort::Whole : sort_;
    if (sort_ == Sort::Real) {
      const at::Tensor values = adopt_values(reals_);
      return entry_->is_list ? values.view({-1, std::ssize(entry_->columns)}) : values;
    }
    // There is no mean of categories, so under `missing: mean` a missing one is a category of its own.
    if (sort_ == Sort::Category && missing_ == TableFormat::Missing::Mean) {
      for (int64_t& value : integers_) value = value == kMissingInteger ? numbering_.of("") : value;
    }
    if (!entry_->is_inherited && sort_ == Sort::Category) {
      schema.names = numbering_.sort(integers_);
      schema.classes = std::ssize(schema.names);
    } else if (!entry_->is_inherited) {
      const bool counts =
          std::ranges::none_of(integers_, [](int64_t value) { return value < 0 && value != kMissingInteger; });
      schema.classes = counts ? std::max<int64_t>(std::ranges::max(integers_), -1) + 1 : 0;
    }
    return adopt_values(integers_);
  }

 private:
  struct Spelling {
    std::size_t row;
    std::string text;
  };

  /// Turns the whole numbers back into their cells' texts.
  void take_as_categories() {
    sort_ = Sort::Category;
    auto spelling = spellings_.begin();
    for (const int64_t value : std::exchange(integers_, {})) {
      if (value == kMissingInteger) {
        integers_.push_back(value);
      } else {
        const bool is_spelled = spelling != spellings_.end() && spelling->row == integers_.size();
        add_category(is_spelled ? (spelling++)->text : std::to_string(value));
      }
    }
  }

  void add_missing(std::string_view cell) {
    if (missing_ == TableFormat::Missing::Error) {
      fail<IoError>("the cell is missing", cell.empty() ? "" : ", as data.na has " + show_cell(cell),
                    "; set data.missing to drop or mean");
    }
    if (sort_ == Sort::Category && missing_ == TableFormat::Missing::Mean) return add_category("");
    sort_ == Sort::Real ? reals_.push_back(NAN) : integers_.push_back(kMissingInteger);
  }

  void add_category(std::string_view name) {
    integers_.push_back(numbering_.of(name));
    if (numbering_.size() > kMaxCategories && !entry_->is_inherited) {
      fail<IoError>("the column has more than ", kMaxCategories, " categories");
    }
  }

  void add_number(double number, std::string_view cell) {
    constexpr double kExact = 9e15;  // Below this, a double holds every integer.
    if (sort_ == Sort::Whole) {
      if (number == std::trunc(number) && std::abs(number) < kExact) {
        if (!entry_->is_inherited && !is_plain_integer(cell))
          spellings_.push_back({integers_.size(), std::string(cell)});
        return integers_.push_back(static_cast<int64_t>(number));
      }
      if (entry_->is_inherited) {
        fail<IoError>(show_cell(cell), " is not a whole number, as all were in training; for floats, train with [",
                      entry_->columns[0], "] in data.columns");
      }
      sort_ = Sort::Real;
      reals_.reserve(integers_.capacity());
      for (const int64_t value : std::exchange(integers_, {})) {
        reals_.push_back(value == kMissingInteger ? NAN : static_cast<float>(value));
      }
    }
    if (std::abs(number) > std::numeric_limits<float>::max())
      fail<IoError>(show_cell(cell), " is too large for float32");
    reals_.push_back(static_cast<float>(number));
  }

  [[noreturn]] void fail_mixed(std::string_view cell) const {
    const bool has_texts = sort_ == Sort::Category;
    fail<IoError>(show_cell(cell), has_texts ? " is a number" : " is not a number",
                  first_line_ > 0 ? c10::str(", unlike the cell on line ", first_line_) : "",
                  "; list a text for a missing cell in data.na",
                  entry_->is_inherited ? ""
                  : entry_->is_list    ? ", or give a column of categories a key of its own"
                                       : ", or a column of categories in data.categories");
  }

  TableEntry* entry_;
  CellRules* rules_;
  TableFormat::Missing missing_;
  Sort sort_;
  int64_t first_line_ = 0;  // of the cell that decided between numbers and texts, if one did
  Numbering numbering_;
  std::vector<float> reals_;
  std::vector<int64_t> integers_;
  std::vector<Spelling> spellings_;  // of the whole numbers that are not plain
};

/// Lets the start of the file settle the decimal mark, and returns how many rows to make room for.
std::size_t look_ahead(const TableFile& file, const TableFormat& format, NumberReader& numbers) {
  double count = 0;
  Splitter rows(file.start(), {file.header().delimiter}, file.header().line);
  for (rows.next(); rows.next(); ++count) {
    if (rows.problem() != nullptr || file.header().misfit(rows.cells())) break;
    auto place = file.places().begin();
    for (const TableEntry& entry : format.entries) {
      for (std::size_t i = 0; i < entry.columns.size(); ++i, ++place) {
        if (entry.schema.sort != EntrySchema::Sort::Category) numbers.learn(rows.cells()[*place], rows.line());
      }
    }
  }
  const double expected = count * file.expected_scale();
  const double bytes = expected * static_cast<double>(file.places().size() * sizeof(float));
  if (bytes > kBytesWorthChecking) check_memory(bytes, "the table");
  // Room that is never written takes no memory, whereas growing would copy.
  return static_cast<std::size_t>(1.25 * expected);
}

/// Hands the cells of each row to their entries.
class ColumnReader {
 public:
  ColumnReader(const std::filesystem::path& path, TableFormat& format)
      : format_(&format),
        file_(path, format),
        rules_{{mark_named(format.decimal), file_.header().delimiter}, MissingTexts(format.na)},
        groups_(/*is_exact=*/format.is_lenient) {
    const std::size_t room = look_ahead(file_, format, rules_.numbers);
    table_.lines.reserve(room);
    if (format.has_windows() && format.time != "none" && !format.is_lenient) timeline_.emplace(file_, format);
    readers_.reserve(format.entries.size());
    table_.rounding.reserve(format.entries.size());
    for (TableEntry& entry : format.entries) {
      for (Rounding& rounding : table_.rounding.emplace_back(entry.columns.size())) {
        columns_.push_back({readers_.size(), &rounding});
      }
      readers_.emplace_back(entry, rules_, format.missing_in(entry), room);
    }
  }

  TableColumns read() && {
    const bool seeks_totals = format_->totals != "keep" && !format_->is_lenient;
    while (file_.next()) {
      if (seeks_totals) totals_.see(file_);
      const std::size_t groups_before = groups_.size();
      const int64_t group = format_->group.empty() ? 0 : read_group();
      // Blank lines before a new group only set it apart.
      if (file_.gap() > 0 && groups_.size() == groups_before) add_gap(group);
      add_row(file_.cells(), file_.line(), group);
    }
    if (table_.lines.empty())
      fail<IoError>(file_.name(), ":", file_.header().line, ": there are no rows under the header");
    for (std::size_t i = 0; i < readers_.size(); ++i) {
      try {
        table_.values.push_back(readers_[i].finish());
      } catch (const IoError& error) {
        fail<IoError>(file_.name(), ": column ", quote(format_->entries[i].columns[0]), ": ", error.what());
      }
    }
    if (seeks_totals) totals_.check(file_, *format_, table_);
    if (timeline_) timeline_->check(table_);
    table_.decimal = rules_.numbers.mark();
    return std::move(table_);
  }

 private:
  struct Column {
    std::size_t entry;
    Rounding* rounding;
  };

  int64_t read_group() {
    const std::size_t place = file_.places().back();
    const std::string_view group = trim_blanks(file_.cells()[place]);
    if (!rules_.na.has(group)) return groups_.of(group);
    totals_.check_row(file_);
    file_.fail_here("column " + quote(file_.header().names[place]) +
                    ": the cell is missing, and every row needs its group");
  }

  void add_gap(int64_t group) {
    const int64_t first = file_.line() - file_.gap();
    const auto refuse = [&](const char* why) { fail<IoError>(file_.name(), ":", first, ": the row is empty, ", why); };
    if (!table_.groups.empty() && table_.groups.back() != group) {
      refuse("and lies between two groups, either of which may miss it; give it its group, or delete it");
    }
    if (format_->missing == TableFormat::Missing::Error) {
      refuse("so a step of the series is missing; delete it if none is, or set data.missing to drop or mean");
    }
    const std::vector<std::string_view> blanks(file_.cells().size());
    for (int64_t line = first; line < file_.line(); ++line) add_row(blanks, line, group);
  }

  void add_row(Cells cells, int64_t line, int64_t group) {
    const bool measures = std::ssize(table_.lines) < Rounding::kRows;
    table_.lines.push_back(line);
    if (!format_->group.empty()) table_.groups.push_back(group);
    if (timeline_) timeline_->add(cells, line);
    const std::vector<std::size_t>& places = file_.places();
    std::size_t i = 0;
    try {
      for (; i < columns_.size(); ++i) {
        readers_[columns_[i].entry].add(cells[places[i]], line, measures ? columns_[i].rounding : nullptr);
      }
    } catch (const IoError& error) {
      totals_.check_row(file_);
      fail<IoError>(file_.name(), ":", line, ": column ", quote(file_.header().names[places[i]]), " of ",
                    quote_key(format_->entries[columns_[i].entry].key), ": ", error.what());
    }
  }

  TableFormat* format_;
  TableFile file_;
  CellRules rules_;
  TableColumns table_;
  std::vector<EntryReader> readers_;
  std::vector<Column> columns_;
  Numbering groups_;
  TotalsSearch totals_;
  std::optional<Timeline> timeline_;
};

}  // namespace

TableColumns read_columns(const std::filesystem::path& path, TableFormat& format) {
  return ColumnReader(path, format).read();
}

}  // namespace tensordict::detail
