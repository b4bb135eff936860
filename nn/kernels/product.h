#pragma once

// Matrix products on oneDNN's matmul primitive, or on ATen's for tensors that no kernel may read.

#include <ATen/core/Tensor.h>

namespace tensordict::detail {

/// Whether this build and CPU have native products of `dtype`, float32 or bfloat16.
bool onednn_supports(at::ScalarType dtype);

/// Whether products of bfloat16 have instructions of their own here, whatever library makes them.
bool processor_has_bfloat16();

/// A tensor [..., columns], read as a matrix or as its transpose. Real views would cost more than a small product.
struct Factor {
  at::Tensor tensor;
  bool transposed = false;

  int64_t rows() const { return transposed ? tensor.size(-1) : tensor.numel() / tensor.size(-1); }
  int64_t columns() const { return tensor.numel() / rows(); }
};

/// a times b plus `bias`, in float32. The factors are not empty and have one dtype.
/// The result keeps the leading dimensions of `a`, unless that is transposed.
at::Tensor matrix_product(const Factor& a, const Factor& b, const at::Tensor& bias = {});

}  // namespace tensordict::detail
