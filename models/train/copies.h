#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace tensordict::detail {

/// Copies of tensors as they were before a step, in memory that serves every step.
class TensorCopies {
 public:
  /// A large tensor is copied again only if LibTorch has counted a change of it. Batch norm counts none.
  void take(at::TensorList tensors);
  /// Gives those tensors their earlier values.
  void restore() const;
  /// The copy of the tensor at `position`.
  const at::Tensor& operator[](std::size_t position) const { return kept_[position].copy; }

 private:
  struct Kept {
    at::Tensor tensor;
    at::Tensor copy;
    const void* memory = nullptr;
    int64_t version = -1;

    bool is_current() const;
  };
  std::vector<Kept> kept_;
};

}  // namespace tensordict::detail
