#pragma once

// Holds the rows of a series against the times that its file gives them.

#include <tensordict/models/data/table/file.h>

namespace tensordict::detail {

class Timeline {
 public:
  /// Throws IoError if `format.time` names a column that the file lacks.
  Timeline(const TableFile& file, const TableFormat& format);

  /// Takes the next row, whose cells may all be empty.
  void add(Cells cells, int64_t line);
  /// Throws IoError, naming the line, unless each row of a group is one step after the last. Of several columns that
  /// may be the time, and of several ways to read one, any may say so.
  void check(const TableColumns& table) const;

 private:
  /// One way to read one column.
  struct Reading {
    std::size_t place;
    double (*read)(std::string_view);
    bool is_date;
    std::vector<double> times{};  // NaN for a missing cell
  };
  struct Fault {
    std::size_t row;
    std::string text;
  };

  void choose(Cells first);
  static std::optional<Fault> find_fault(const std::vector<double>& times, const std::vector<std::size_t>& rows,
                                         const TableColumns& table);
  /// Whether the column is a feature, such as the hour of the day, or the same throughout each group.
  bool is_no_time(const Reading& reading, const std::vector<std::vector<std::size_t>>& groups) const;

  const TableFile* file_;
  const TableFormat* format_;
  std::optional<std::size_t> named_;
  std::optional<std::size_t> clock_;  // the column that adds the time of day to a date
  std::vector<Reading> readings_;
  bool has_chosen_ = false;
};

}  // namespace tensordict::detail
