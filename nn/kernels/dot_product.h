#pragma once

// Attention over separate heads, with the derivatives that ATen's fused kernels lack.

#include <ATen/core/Tensor.h>

#include <array>

namespace tensordict::detail {

struct AttentionInputs {
  at::Tensor query;      ///< [..., heads, T, width]
  at::Tensor keys;       ///< [..., heads, S, width]
  at::Tensor values;     ///< [..., heads, S, width]
  at::Tensor visible{};  ///< Bool, broadcasting to [..., heads, T, S], or undefined. A query that sees none gets zeros.
  bool causal = false;   ///< Whether a query sees only the keys up to its own position.
};

/// `at::scaled_dot_product_attention`, with its speed and its bits, but with forward-mode and higher derivatives too.
/// With `dropout` it has those only on the CPU. Takes `visible` or `causal`, but not both.
at::Tensor dot_product_attention(const AttentionInputs& inputs, double dropout = 0);

/// The same from products and a softmax. The weights are multiplied by `factors`, if that is defined.
at::Tensor plain_attention(const AttentionInputs& inputs, const at::Tensor& factors = {});
/// The gradients of the query, the keys and the values, given that of the result, and differentiable in turn.
std::array<at::Tensor, 3> plain_attention_backward(const at::Tensor& grad, const AttentionInputs& inputs,
                                                   const at::Tensor& factors = {});

}  // namespace tensordict::detail
