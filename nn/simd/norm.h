#pragma once

// The loops of kernels/norm.h, over plain floats, on the calling thread. The forward norm is that of dense.h.

#include <tensordict/nn/simd/dense.h>

namespace tensordict::detail {

struct NormKernels {
  /// `x_grad` may be `grad`. Adds to the gradients of the weight and the bias, unless they are null.
  void (*normalize_backward)(const RowNorm& norm, const float* x, const float* grad, float* x_grad, float* weight_grad,
                             float* bias_grad, int64_t rows);
  /// Turns features i and i + `half` of each row by angle i, or with a `direction` of -1 back. `out` may be `in`.
  void (*rotate)(const float* cos, const float* sin, int64_t half, float direction, const float* in, float* out,
                 int64_t rows);
};

/// The best for this processor, or null in a build without Highway.
const NormKernels* norm_kernels();

}  // namespace tensordict::detail
