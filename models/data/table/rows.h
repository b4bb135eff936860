#pragma once

#include <tensordict/models/data/table/file.h>

namespace tensordict::detail {

/// A table in memory, and its examples: a row, with the windows around it. Windows are gathered only for a batch.
/// An example goes by its position among the rows, in an order in which each group's are together.
class TableRows {
 public:
  /// Holds out `share` of each group's rows: the last ones, or those that `seed` draws, which windows do not allow.
  /// Missing cells are treated as `format` says.
  TableRows(const std::filesystem::path& path, TableFormat format, double share, const Warn& warn,
            std::optional<int64_t> seed = {});
  /// In place of those that were drawn. The means that were filled in stay.
  void hold_out_last();

  /// With the schemas complete.
  const TableFormat& format() const { return format_; }
  const TableColumns& columns() const { return columns_; }
  const std::string& file() const { return file_; }
  /// Whether entry `index` had cells that got the mean.
  bool was_filled(std::size_t index) const { return std::ranges::count(filled_, index) > 0; }
  Specs specs() const;
  /// How many rows an example covers.
  int64_t span() const { return reach_.last - reach_.first + 1; }

  /// Positions, int64. No window of one part has a row of the other part, or of another group.
  const at::Tensor& training() const { return training_; }
  const at::Tensor& held_out() const { return held_out_; }
  /// A copy of the examples at `positions`.
  TensorDict batch(const at::Tensor& positions) const;
  /// The row of `columns` at each of `positions`.
  at::Tensor rows_at(const at::Tensor& positions) const { return order_.take(positions); }
  int64_t line(int64_t position) const { return columns_.lines[order_.const_data_ptr<int64_t>()[position]]; }
  std::string fingerprint() const;

 private:
  /// Positions from `start` up to `stop`, of which those from `cut` are held out.
  struct Group {
    int64_t start;
    int64_t cut;
    int64_t stop;
  };

  std::vector<Group> arrange(double share, const std::vector<std::vector<bool>>& gaps);
  void list_examples(const std::vector<Group>& groups, const std::vector<std::vector<bool>>& gaps);
  /// Returns how many cells of entry `index` were missing.
  int64_t fill(std::size_t index, const std::vector<Group>& groups, const std::string& file);

  std::string file_;
  std::vector<std::size_t> filled_;
  TableFormat format_;
  TableColumns columns_;
  Window reach_;      // of all windows and the row itself
  at::Tensor order_;  // the row at each position
  at::Tensor training_;
  at::Tensor held_out_;
};

}  // namespace tensordict::detail
