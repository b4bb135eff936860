#pragma once

// Passes that compute and round in one go. Each is left to ATen without Highway, and for a tensor that no kernel may
// read.

#include <tensordict/nn/simd/pointwise.h>

#include <ATen/core/Tensor.h>

namespace tensordict::detail {

/// Between the layers of a fused feed-forward: `at::gelu(x)`, or `x.relu().square()`.
enum class FusedActivation : std::uint8_t { Gelu, SquaredRelu };

inline Pass forward_pass(FusedActivation activation) {
  return activation == FusedActivation::Gelu ? Pass::Gelu : Pass::SquaredRelu;
}

/// `x.to(dtype)`
at::Tensor rounded(const at::Tensor& x, at::ScalarType dtype);
at::Tensor rounded_activation(FusedActivation activation, const at::Tensor& x, at::ScalarType dtype);
/// `grad` times the activation's slope at `x`. May overwrite `grad`.
at::Tensor rounded_activation_backward(FusedActivation activation, const at::Tensor& grad, const at::Tensor& x,
                                       at::ScalarType dtype);

}  // namespace tensordict::detail
