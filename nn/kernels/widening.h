#pragma once

#include <ATen/core/Tensor.h>

namespace tensordict::detail {

/// `at::linear(input, weight.to(at::kFloat), bias)` for a float32 `input` and a 16-bit `weight`, without that copy.
/// With few rows the time goes to reading the weights, so it takes half of float32's.
at::Tensor widening_linear(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias);

}  // namespace tensordict::detail
