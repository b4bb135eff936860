#pragma once

// The arithmetic of a block beside its products. Each can be recorded, and has every derivative.

#include <tensordict/models/transformer.h>
#include <tensordict/nn/kernels/norm.h>

namespace tensordict::detail {

at::Tensor activate(const at::Tensor& x, TransformerOptions::Activation activation);
/// `activate(gate) * x`
at::Tensor apply_gate(const at::Tensor& gate, const at::Tensor& x, TransformerOptions::Activation activation);

/// For the heads in `packed`, at `count` positions from `start`.
Rotation rotation_for(const at::Tensor& packed, int64_t head_width, int64_t start, int64_t count,
                      const TransformerOptions& options);

/// [..., groups, head width] to [..., heads, head width], in which neighbouring heads are copies of one group.
at::Tensor share_heads(const at::Tensor& groups, int64_t heads);

}  // namespace tensordict::detail
