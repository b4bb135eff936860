#pragma once

// The loops of kernels/ancestors.h, over plain floats, on the calling thread.

#include <cstdint>

namespace tensordict::detail {

/// Some of the heads of some of the nodes of a forest.
struct AncestorHeads {
  const float* packed = nullptr;  ///< [nodes, heads + 2 * kv_heads, head_width]: queries, keys, values
  const int64_t* parents = nullptr;
  const int64_t* depths = nullptr;
  int64_t heads = 0;
  int64_t kv_heads = 0;  ///< Each serves a group of neighbouring heads.
  int64_t head_width = 0;
  double dropout = 0;
  const bool* kept = nullptr;       ///< [pairs, heads], or null. Each node's pairs go from the root down to itself,
  const int64_t* starts = nullptr;  ///< and begin here.
  int64_t first_node = 0;
  int64_t end_node = 0;
  int64_t first_head = 0;
  int64_t end_head = 0;
};

struct AncestorKernels {
  /// `output` is [nodes, heads, head_width].
  void (*forward)(const AncestorHeads& some, float* output);
  /// Adds to `packed_grad`, in the rows of the nodes and of their ancestors.
  void (*backward)(const AncestorHeads& some, const float* output_grad, float* packed_grad);
};

/// The best for this processor, or null in a build without Highway.
const AncestorKernels* ancestor_kernels();

}  // namespace tensordict::detail
