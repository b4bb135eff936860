#pragma once

// Attention on the CPU, straight from the packed projection, in memory that grows in proportion to the length. The
// reference is at::scaled_dot_product_attention.

#include <ATen/core/Tensor.h>

namespace tensordict::detail {

struct AttentionExtras {
  int64_t kv_heads = 0;  ///< Heads of keys and values, each shared by neighbouring heads; 0 is one for each.
  double dropout = 0;    ///< Up to 256 x 256 weights a head, it drops those that ATen would.
  at::Tensor memory{};   ///< [..., S, keys and values] of another sequence, if `packed` has only queries.
};

/// Whether this build has the kernel, and the tensor's device and dtype suit `packed_attention`. False while
/// `is_recording`, so that the caller takes `dot_product_attention`, which is recorded as one call.
bool packed_attention_supports(const at::Tensor& packed);

/// `packed` [..., T, queries, keys and values] holds their heads side by side; the result is [..., T, queries].
/// `mask`, if defined, is bool [..., S], true at the keys that may be seen. A query that sees none gets zeros.
/// Forward-mode and higher derivatives come from `plain_attention`.
at::Tensor packed_attention(const at::Tensor& packed, int64_t heads, const at::Tensor& mask, bool causal,
                            const AttentionExtras& extras = {});

}  // namespace tensordict::detail
