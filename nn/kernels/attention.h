#pragma once

// Self-attention on the CPU, straight from the packed projection. The reference is at::scaled_dot_product_attention.

#include <ATen/core/Tensor.h>

namespace tensordict::detail {

/// Whether this build has the kernel, and the dtype and the size of a head suit `packed_attention`. False while
/// `is_recording`, so that the caller takes `dot_product_attention`, which is recorded as one call.
bool packed_attention_supports(const at::Tensor& packed, int64_t heads);

/// `packed` [..., T, 3 * width] holds the queries, keys and values side by side; the result is [..., T, width].
/// `mask`, if defined, is bool [..., T], true at the keys that may be seen. A query that sees none gets zeros.
/// Forward-mode and higher derivatives come from `plain_attention`.
at::Tensor packed_attention(const at::Tensor& packed, int64_t heads, const at::Tensor& mask, bool causal);

}  // namespace tensordict::detail
