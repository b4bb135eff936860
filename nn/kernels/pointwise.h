#pragma once

// Passes that compute and round in one go. Each is left to ATen without Highway, and for a tensor that no kernel may
// read.

#include <ATen/core/Tensor.h>

namespace tensordict::detail {

/// `x.to(dtype)`
at::Tensor rounded(const at::Tensor& x, at::ScalarType dtype);
/// `at::gelu(x).to(dtype)`
at::Tensor rounded_gelu(const at::Tensor& x, at::ScalarType dtype);
/// `at::gelu_backward(grad, x).to(dtype)`, which may overwrite `grad`.
at::Tensor rounded_gelu_backward(const at::Tensor& grad, const at::Tensor& x, at::ScalarType dtype);

}  // namespace tensordict::detail
