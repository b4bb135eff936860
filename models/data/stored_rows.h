#pragma once

#include <tensordict/models/dataset.h>

namespace tensordict::detail {

/// A source of rows that another program wrote: in any dtype, without a record of classes, and perhaps with gaps.
class StoredRows : public FiniteSource {
 public:
  /// With one batch dimension, as they are stored.
  const TensorDict& rows() const { return rows_; }
  /// A copy of the rows at `positions`, as `specs` describes them.
  TensorDict take(const at::Tensor& positions) const;
  Specs specs() const final { return specs_; }

  /// From now on, gives each floating-point entry in the dtype that `wanted` has for it, if that is one too.
  void convert_to(const Specs& wanted);
  /// `specs` with float32 for all floating-point entries, and with the classes of integers that are never negative.
  Specs usual_specs(Specs specs) const;

 protected:
  explicit StoredRows(TensorDict rows);

 private:
  TensorDict rows_;
  Specs specs_;
  bool converts_ = false;
};

}  // namespace tensordict::detail
