#pragma once

// Reads a table row by row, so that its text is never in memory as a whole.

#include <tensordict/models/config/support/encoding.h>
#include <tensordict/models/data/table/csv.h>
#include <tensordict/models/data/table/format.h>
#include <tensordict/models/data/table/rounding.h>

#include <limits>

namespace tensordict::detail {

/// Marks a missing cell among integers, as NaN does among floats.
constexpr int64_t kMissingInteger = std::numeric_limits<int64_t>::min();

/// The rows under the header of a file. Every failure is an IoError that names the file and the line.
class TableFile {
 public:
  /// The header is the first row that has all the columns of `format`.
  TableFile(const std::filesystem::path& path, const TableFormat& format);

  const std::string& name() const { return name_; }
  const Header& header() const { return header_; }
  /// Where each column of `format` is: those of its entries in order, and then the group's.
  const std::vector<std::size_t>& places() const { return places_; }
  bool has_byte_order_mark() const { return reader_.has_byte_order_mark(); }
  /// The whole lines from the header to the end of the first mebibyte.
  std::string_view start() const { return whole_lines().substr(header_.offset); }
  /// How many times as long as `start` the file may be.
  double expected_scale() const;

  /// Goes to the next row that is not blank; false at the end.
  bool next();
  /// At least as many as the header has names.
  Cells cells() const { return rows_->cells(); }
  int64_t line() const { return rows_->line(); }
  /// In a series, how many blank lines lie between this row and the one before. Each is a missing row.
  int64_t gap() const { return gap_; }
  [[noreturn]] void fail_here(const std::string& message) const;

 private:
  std::string_view whole_lines() const;

  std::string name_;
  TextReader reader_;
  std::string start_;
  bool is_whole_ = false;
  Header header_;
  std::vector<std::size_t> places_;
  std::optional<Splitter> rows_;
  std::size_t first_width_ = 0;
  bool is_lenient_;
  bool is_series_;
  int64_t gap_ = 0;
};

struct TableColumns {
  /// For each entry: float32 or int64, [rows] or, for a list, [rows, columns].
  std::vector<at::Tensor> values{};
  std::vector<int64_t> lines{};
  /// Each row's group, numbered as they first appear; empty without groups.
  std::vector<int64_t> groups{};
  char decimal = '.';
  /// For each entry and each of its columns.
  std::vector<std::vector<Rounding>> rounding{};
};

/// Reads the entries of `format`, and completes their schemas but for the fills.
TableColumns read_columns(const std::filesystem::path& path, TableFormat& format);

}  // namespace tensordict::detail
