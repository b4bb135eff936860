#pragma once

#include <tensordict/core/io/files.h>
#include <tensordict/core/tensordict.h>
#include <tensordict/models/data/table/csv.h>

#include <map>

namespace tensordict::detail {

struct TableStyle {
  char delimiter = ',';
  char decimal = '.';
  bool byte_order_mark = false;
  /// For entries that hold classes, or a score for each: their names.
  std::map<Key, std::vector<std::string>> names{};
};

/// Writes rows of given cells and then of entries, to a file that takes its place only at `finish`.
class TableWriter {
 public:
  /// `rows` has one batch dimension. Writes the header, which starts with `titles`.
  TableWriter(const std::filesystem::path& path, const TensorDict& rows, TableStyle style,
              const std::vector<std::string>& titles = {});

  /// One for each title, and then the values of `row`, or without one empty cells.
  void write(Cells cells, std::optional<int64_t> row);
  void finish();

 private:
  struct Block {
    int64_t width;
    const std::vector<std::string>* names;
    at::Tensor values{};               // float32, float64 or int64,
    std::vector<std::string> texts{};  // or else these
  };

  void add_text(std::string_view text);
  template <class T>
  void add_number(T value);
  void add_values(const Block& block, int64_t row);

  TableStyle style_;
  std::size_t titles_;
  std::vector<Block> blocks_;
  Scratch scratch_;
  FileWriter file_;
  std::string pending_;
};

}  // namespace tensordict::detail
