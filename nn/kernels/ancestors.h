#pragma once

// Attention of each node of a forest to those on its path from the root, itself included.

#include <ATen/core/Tensor.h>

namespace tensordict::detail {

/// Both are int64 [nodes], on the device of the values. The kernels trust that they are those of a forest.
struct Ancestry {
  at::Tensor parents{};
  at::Tensor depths{};  ///< 0 at a root.
};

/// `packed` [nodes, queries, keys and values] holds their heads side by side; the result is [nodes, queries].
/// The kernel, for float32 and narrower on the CPU, keeps nothing for a pair of nodes but dropout's draw. ATen does the
/// rest, and the higher derivatives, in memory for each pair of a node and an ancestor.
at::Tensor ancestor_attention(const at::Tensor& packed, const Ancestry& forest, int64_t heads, int64_t kv_heads,
                              double dropout = 0);

/// For each node, the mean of `values` [nodes, width] over its path.
at::Tensor path_means(const at::Tensor& values, const Ancestry& forest);

}  // namespace tensordict::detail
