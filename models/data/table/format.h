#pragma once

// What a config says of a table, and what training adds to that.

#include <tensordict/models/config/fields.h>
#include <tensordict/models/dataset.h>

namespace tensordict::detail {

/// What an entry holds. The training file decides it, and later files are read to match.
struct EntrySchema {
  enum class Sort : std::uint8_t { Unknown, Real, Whole, Category };

  Sort sort = Sort::Unknown;
  std::vector<std::string> names{};  // of the categories, in the order of their numbers
  int64_t classes = 0;
  std::vector<double> fills{};  // for each column's missing cells, under `missing: mean`
};

struct Window {
  int64_t first = 0;
  int64_t last = 0;
};

/// One key of the batches, and the columns that it is made of.
struct TableEntry {
  Key key;
  std::vector<std::string> columns;
  bool is_list = false;
  std::optional<Window> window{};
  EntrySchema schema{};
  bool is_inherited = false;  // whether `schema` is a trained model's
  bool is_target = false;     // whether only the loss reads it
};

struct TableFormat {
  enum class Missing : std::uint8_t { Error, Drop, Mean };

  std::vector<TableEntry> entries{};
  std::string group{};        // a column, or empty
  std::string time = "auto";  // or a column, or "none"
  Missing missing = Missing::Error;
  std::vector<std::string> na{"NA", "N/A", "#N/A", "NaN", "NULL"};
  std::string delimiter = "auto";
  std::string decimal = "auto";
  std::string encoding = "auto";
  std::string encoding_option = "data.encoding";  // what messages call it
  std::string totals = "error";
  /// For a run whose schema has no `strict`, which must find the rows that it began with: blank rows, totals and times
  /// are not looked at, and targets are filled in.
  bool is_lenient = false;

  /// No target is ever made up: where others get the mean, its row is dropped.
  Missing missing_in(const TableEntry& entry) const {
    return missing == Missing::Mean && entry.is_target && !is_lenient ? Missing::Drop : missing;
  }
  bool has_windows() const;
  /// Null if there is none.
  const TableEntry* find(const Key& key) const;
};

/// Those of the data type `table` that say how a file is read.
Fields table_fields(TableFormat& o);
/// With `config.schema` in the entries.
TableFormat read_table_format(const DataConfig& config);
/// For `DataSource::schema`.
std::string write_schema(const TableFormat& format);
/// What that wrote, for rows that its run did not begin with. Any other text stays as it is.
std::string schema_for_new_rows(const std::string& schema);
/// Whether any of its columns holds categories.
bool names_categories(const std::string& schema);
/// What that wrote, with only the entries whose keys are `kept`. Any other text stays as it is.
std::string schema_of_entries(const std::string& schema, const std::function<bool(const std::string& key)>& kept);

}  // namespace tensordict::detail
