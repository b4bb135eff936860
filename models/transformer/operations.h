#pragma once

// The arithmetic of a block beside its products. Each can be recorded, and has every derivative.

#include <tensordict/models/transformer.h>

namespace tensordict::detail {

/// Divides the last dimension by its root mean square, and scales it by `weight` if that is defined.
at::Tensor rms_normalize(const at::Tensor& x, const at::Tensor& weight, double eps);

at::Tensor activate(const at::Tensor& x, TransformerOptions::Activation activation);
/// `activate(gate) * x`
at::Tensor apply_gate(const at::Tensor& gate, const at::Tensor& x, TransformerOptions::Activation activation);

/// The angle by which each position turns each pair of a head's features. Both are [T, 1, head width / 2].
struct Rotation {
  at::Tensor cos;
  at::Tensor sin;
};

/// For `heads` [..., T, count, head width], whose first element is at position `start`.
Rotation rotation_for(const at::Tensor& heads, int64_t start, const TransformerOptions& options);
/// Feature i of a head is paired with feature i + head width / 2, as in Hugging Face's Llama.
at::Tensor rotate(const at::Tensor& heads, const Rotation& rotation);

/// [..., groups, head width] to [..., heads, head width], in which neighbouring heads are copies of one group.
at::Tensor share_heads(const at::Tensor& groups, int64_t heads);

}  // namespace tensordict::detail
