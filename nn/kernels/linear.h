#pragma once

// A linear map on oneDNN's matmul primitive. The reference is at::linear.

#include <ATen/core/Tensor.h>

namespace tensordict::detail {

/// Whether this build and CPU have native products of `product`, float32 or bfloat16.
bool onednn_supports(at::ScalarType product);

/// Depends on shapes, dtypes and the CPU, and never on timing or history, so that a resumed run repeats exactly.
bool onednn_is_faster(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                      at::ScalarType product);

/// Differentiable. The factors are rounded to `product`; sums, the result and the weight's gradient are float32.
at::Tensor onednn_linear(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                         at::ScalarType product);

}  // namespace tensordict::detail
