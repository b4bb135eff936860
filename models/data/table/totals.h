#pragma once

// Finds the rows that sum up others, which spreadsheets put under their data.

#include <tensordict/models/data/table/file.h>

namespace tensordict::detail {

class TotalsSearch {
 public:
  /// Looks at the label of the row at which `file` stands.
  void see(const TableFile& file);
  /// For a row that cannot be read: throws IoError if it is the first that is labelled as a total.
  void check_row(const TableFile& file) const;
  /// Throws IoError, naming the line, if a row was labelled as a total, or if the last holds the sum of those above.
  void check(const TableFile& file, const TableFormat& format, const TableColumns& table) const;

 private:
  struct Labelled {
    int64_t line;
    std::size_t place;
    std::string label;
    int64_t count = 1;  // of the rows with such a label
  };
  std::optional<Labelled> first_;
};

}  // namespace tensordict::detail
