#pragma once

#include <cmath>
#include <cstdint>
#include <limits>
#include <optional>
#include <string>

namespace tensordict::detail {

/// Finds out whether float32 can tell the numbers of one column apart. It cannot if they lie far from 0 beside their
/// differences, as Unix times do.
class Rounding {
 public:
  /// So many rows settle it.
  static constexpr int64_t kRows = 16'384;

  /// Takes the next row's number.
  void add(double number);
  /// What is lost and how to keep it; nothing if float32 will do.
  std::optional<std::string> damage() const;

 private:
  double least_ = std::numeric_limits<double>::infinity();
  double most_ = -std::numeric_limits<double>::infinity();
  double error_ = 0;  // the greatest
  double last_ = NAN;
  int64_t changes_ = 0;  // from one row to the next
  int64_t merged_ = 0;   // those of them that float32 hides
};

}  // namespace tensordict::detail
