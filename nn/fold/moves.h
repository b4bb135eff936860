#pragma once

// Moving rows between a forest and its levels, with gradients of any order.

#include <tensordict/nn/fold.h>

#include <span>

namespace tensordict::detail {

/// Numbers of rows, which are known to be in range.
class RowIndex {
 public:
  /// Without `uses_kernels`, and for any tensor but plain float32 on the CPU, the moves are ATen's.
  RowIndex(std::span<const int64_t> rows, bool uses_kernels);

  RowIndex part(int64_t start, int64_t count) const;
  /// out[i] = source[rows[i]]
  at::Tensor take(const at::Tensor& source) const;
  /// out[k] reduces each source[i] whose rows[i] is k. All `count` rows of it have one, unless it is a sum.
  at::Tensor reduce(const at::Tensor& source, int64_t count, Reduce how = Reduce::Sum) const;

 private:
  bool suits_kernels(const at::Tensor& source) const;
  at::Tensor on(at::Device device) const { return all_.narrow(0, start_, count_).to(device); }
  at::Tensor sum(const at::Tensor& source, int64_t count) const;

  at::Tensor all_;
  int64_t start_ = 0;
  int64_t count_;
  bool uses_kernels_;
};

}  // namespace tensordict::detail
