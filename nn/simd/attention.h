#pragma once

// The loops of kernels/attention.h, over plain floats, on the calling thread.

#include <cstdint>

namespace tensordict::detail {

/// Some of the heads of a batch, counted through each sequence in turn.
struct AttentionHeads {
  const float* packed = nullptr;  ///< [sequences, length, 3, heads, head_width]: queries, keys and values
  const bool* mask = nullptr;     ///< [sequences, length], true at the keys that may be seen; or null
  int64_t length = 0;
  int64_t heads = 0;
  int64_t head_width = 0;
  bool causal = false;
  int64_t begin = 0;
  int64_t end = 0;
  float* scratch = nullptr;  ///< of `scratch_size` floats
};

struct AttentionKernels {
  int64_t (*scratch_size)(int64_t length, int64_t head_width);
  /// `output` is [sequences, length, heads, head_width].
  void (*forward)(const AttentionHeads& heads, float* output);
  void (*backward)(const AttentionHeads& heads, const float* output_grad, float* packed_grad);
};

/// The best for this processor, or null in a build without Highway.
const AttentionKernels* attention_kernels();

}  // namespace tensordict::detail
