#pragma once

// Self-attention on the CPU, straight from the packed projection. The reference is at::scaled_dot_product_attention.

#include <ATen/core/Tensor.h>

namespace tensordict::detail {

/// Whether this CPU, the dtype and the head width suit `packed_attention`.
bool packed_attention_supports(const at::Tensor& packed, int64_t heads);

/// `packed` [..., T, 3 * width] holds the queries, keys and values side by side; the result is [..., T, width].
/// `mask`, if defined, is bool [..., T], true at the keys that may be seen. A query that sees none gets zeros.
/// Forward-mode and higher derivatives come from `plain_attention`.
at::Tensor packed_attention(const at::Tensor& packed, int64_t heads, const at::Tensor& mask, bool causal);

}  // namespace tensordict::detail
