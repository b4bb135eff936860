#pragma once

#include <tensordict/models/rl/column.h>

#include <map>

namespace tensordict::detail {

/// Gathers batches of the same rows again and again, into memory that it keeps for each size.
class RowPicker {
 public:
  /// Shares `rows`, whose leaves are raw, and so sees them change.
  explicit RowPicker(const TensorDict& rows);

  /// Valid until the next call with as many `places`.
  const TensorDict& pick(std::span<const int64_t> places);

 private:
  struct Batch {
    std::vector<rl::internal::Column> columns;
    TensorDict td;
  };

  std::vector<rl::internal::Column> columns_;
  std::map<int64_t, Batch> batches_;
};

}  // namespace tensordict::detail
