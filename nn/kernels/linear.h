#pragma once

// Layers on oneDNN's products, or on those of blocked.h. The references are at::linear and ATen's activations, and
// these have all of their derivatives.

#include <tensordict/nn/kernels/pointwise.h>

namespace tensordict::detail {

/// The dtype that autocast asks for on the weight's device, if it is on.
std::optional<at::ScalarType> autocast_dtype(const at::Tensor& weight);

/// Depends on shapes, dtypes and the CPU, and never on timing or history, so that a resumed run repeats exactly.
bool onednn_is_faster(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                      at::ScalarType product);

/// The factors are rounded to `product`; sums, the result and the weight's gradient are float32.
at::Tensor onednn_linear(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                         at::ScalarType product);

/// A linear layer, an activation and a linear layer, all float32, as one step.
at::Tensor onednn_feed_forward(const at::Tensor& input, const at::Tensor& up_weight, const at::Tensor& up_bias,
                               const at::Tensor& down_weight, const at::Tensor& down_bias, at::ScalarType product,
                               FusedActivation activation = FusedActivation::Gelu);

}  // namespace tensordict::detail
