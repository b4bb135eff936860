#include <tensordict/core/io/json.h>
#include <tensordict/core/support/memory.h>
#include <tensordict/core/support/message.h>
#include <tensordict/core/support/text.h>
#include <tensordict/models/data/numbers.h>
#include <tensordict/models/data/table_file.h>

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

/// Gives texts their numbers: those of a trained model, or else new ones as they appear.
class Numbering {
 public:
  Numbering() = default;
  explicit Numbering(const std::vector<std::string>& known) : known_(&known) {
    for (int64_t i = 0; i < std::ssize(known); ++i) {
      numbers_.emplace(known[i], i);
      folded_.emplace(fold_name(known[i]), i);
    }
  }

  /// Throws IoError for a text that the trained model lacks, in any letter case.
  int64_t of(std::string_view text) {
    if (const auto found = numbers_.find(text); found != numbers_.end()) return found->second;
    if (known_ == nullptr) return numbers_.emplace(text, std::ssize(numbers_)).first->second;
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
  const std::vector<std::string>* known_ = nullptr;
  std::map<std::string, int64_t, std::less<>> numbers_;
  std::multimap<std::string, int64_t> folded_;
};

/// What the cells of one file have in common.
struct CellRules {
  NumberReader numbers;
  MissingTexts na;
  TableFormat::Missing missing;
};

/// Collects the values of one entry. One column is of integers until a cell says otherwise.
class EntryReader {
  using Sort = EntrySchema::Sort;

 public:
  EntryReader(TableEntry& entry, CellRules& rules, std::size_t rows)
      : entry_(&entry),
        rules_(&rules),
        sort_(entry.schema.sort),
        numbering_(entry.is_inherited ? Numbering(entry.schema.names) : Numbering()) {
    sort_ == Sort::Real ? reals_.reserve(rows * entry.columns.size()) : integers_.reserve(rows);
  }

  /// Throws IoError, without a place, for a cell that does not fit.
  void add(std::string_view cell, int64_t line) {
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
  }

  /// Completes the schema, and gives up the values.
  at::Tensor finish() {
    EntrySchema& schema = entry_->schema;
    schema.sort = sort_ == Sort::Unknown ? Sort::Whole : sort_;
    if (sort_ == Sort::Real) {
      const at::Tensor values = adopt_values(reals_);
      return entry_->is_list ? values.view({-1, std::ssize(entry_->columns)}) : values;
    }
    // There is no mean of categories, so under `missing: mean` a missing one is a category of its own.
    if (sort_ == Sort::Category && rules_->missing == TableFormat::Missing::Mean) {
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
  void add_missing(std::string_view cell) {
    if (rules_->missing == TableFormat::Missing::Error) {
      fail<IoError>("the cell is missing", cell.empty() ? "" : ", as data.na has " + show_cell(cell),
                    "; set data.missing to drop or mean");
    }
    if (sort_ == Sort::Category && rules_->missing == TableFormat::Missing::Mean) return add_category("");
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
      if (number == std::trunc(number) && std::abs(number) < kExact)
        return integers_.push_back(static_cast<int64_t>(number));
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
  Sort sort_;
  int64_t first_line_ = 0;  // of the cell that decided between numbers and texts, if one did
  Numbering numbering_;
  std::vector<float> reals_;
  std::vector<int64_t> integers_;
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

}  // namespace

TableFile::TableFile(const std::filesystem::path& path, const TableFormat& format)
    : name_(path.string()), reader_(path, std::numeric_limits<std::size_t>::max(), format.encoding) {
  constexpr std::size_t kStartBytes = std::size_t{1} << 20;
  while (start_.size() < kStartBytes && !is_whole_) is_whole_ = !reader_.read(start_);
  std::vector<std::string> wanted;
  for (const TableEntry& entry : format.entries)
    wanted.insert(wanted.end(), entry.columns.begin(), entry.columns.end());
  if (!format.group.empty()) wanted.push_back(format.group);
  std::optional<Header> found = find_header(whole_lines(), format.delimiter, wanted);
  if (!found) fail<IoError>(name_, ": the file has no header", is_whole_ ? "" : " in its first MiB");
  header_ = std::move(*found);
  places_ = header_.find(wanted, name_);
  rows_.emplace(std::string_view(start_).substr(header_.offset), Dialect{header_.delimiter}, header_.line, &reader_);
  rows_->next();
}

std::string_view TableFile::whole_lines() const {
  return std::string_view(start_).substr(0, is_whole_ ? start_.size() : start_.rfind('\n') + 1);
}

double TableFile::expected_scale() const {
  return is_whole_ ? 1 : static_cast<double>(reader_.expected_size()) / static_cast<double>(start_.size());
}

bool TableFile::next() {
  if (!rows_->next()) return false;
  if (rows_->problem() != nullptr) fail_here(rows_->problem());
  if (const std::optional<std::string> misfit = header_.misfit(cells())) fail_here(*misfit);
  if (first_width_ == 0) first_width_ = cells().size();
  // A stray delimiter moves the later cells over, which an empty last one would hide.
  if (cells().size() > std::max(first_width_, header_.names.size())) {
    fail_here(c10::str("the row has ", cells().size(), " cells, and the first has ", first_width_));
  }
  return true;
}

void TableFile::fail_here(const std::string& message) const { fail<IoError>(name_, ":", line(), ": ", message); }

TableColumns read_columns(const std::filesystem::path& path, TableFormat& format) {
  TableFile file(path, format);
  CellRules rules{{format.decimal, file.header().delimiter}, MissingTexts(format.na), format.missing};
  const std::size_t room = look_ahead(file, format, rules.numbers);
  TableColumns table;
  table.lines.reserve(room);
  std::vector<EntryReader> readers;
  std::vector<std::size_t> owners;  // the entry of each column
  readers.reserve(format.entries.size());
  for (TableEntry& entry : format.entries) {
    owners.insert(owners.end(), entry.columns.size(), readers.size());
    readers.emplace_back(entry, rules, room);
  }
  Numbering groups;
  const std::vector<std::size_t>& places = file.places();
  while (file.next()) {
    const Cells cells = file.cells();
    const int64_t line = table.lines.emplace_back(file.line());
    std::size_t column = 0;
    try {
      for (; column < owners.size(); ++column) readers[owners[column]].add(cells[places[column]], line);
      if (format.group.empty()) continue;
      const std::string_view group = trim_blanks(cells[places[column]]);
      if (rules.na.has(group)) fail<IoError>("the cell is missing, and every row needs its group");
      table.groups.push_back(groups.of(group));
    } catch (const IoError& error) {
      file.fail_here(c10::str("column ", quote(file.header().names[places[column]]),
                              column < owners.size() ? " of " + quote_key(format.entries[owners[column]].key) : "",
                              ": ", error.what()));
    }
  }
  if (table.lines.empty())
    fail<IoError>(path.string(), ":", file.header().line, ": there are no rows under the header");
  for (EntryReader& reader : readers) table.values.push_back(reader.finish());
  table.decimal = rules.numbers.mark();
  return table;
}

}  // namespace tensordict::detail
