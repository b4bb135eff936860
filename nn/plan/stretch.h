#pragma once

// One plan for any number of rows. It is recorded at a prime number of them that no other size is a multiple of, so
// the sizes that follow the rows can be told from their values. Rows lie outermost in memory, so no stride follows
// them.

#include <tensordict/nn/plan/operand.h>

#include <ATen/core/ivalue.h>

namespace tensordict::detail {

/// From the sizes of a recording to those of one run. By default it changes nothing.
struct Stretch {
  int64_t recorded = 0;
  int64_t rows = 0;

  explicit operator bool() const { return recorded != 0; }
  bool grows(int64_t size) const { return recorded != 0 && size > 0 && size % recorded == 0; }
  /// Whether it is, or holds, an integer that does.
  bool has_growing(const c10::IValue& literal) const;
  /// Whether at most one dimension grows, and a step along that passes over all of the others.
  bool fits(const Operand& operand) const;
  /// Whether its memory grows.
  bool has_rows(const Operand& operand) const;

  int64_t operator()(int64_t size) const { return grows(size) ? size / recorded * rows : size; }
  at::DimVector sizes(at::IntArrayRef recorded_sizes) const;
  Operand operand(Operand recorded_operand) const;
  c10::IValue literal(const c10::IValue& recorded_literal) const;
};

}  // namespace tensordict::detail
