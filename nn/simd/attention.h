#pragma once

// The loops of kernels/attention.h, over plain floats, on the calling thread.

#include <cstdint>

namespace tensordict::detail {

/// Some of the heads of queries of a batch, counted through each sequence in turn.
struct AttentionHeads {
  const float* queries = nullptr;  ///< [sequences, length, heads, head_width], with positions `query_stride` apart
  int64_t query_stride = 0;
  int64_t length = 0;
  const float* keys = nullptr;  ///< [sequences, key_length, 2, kv_heads, head_width]: keys, then values
  int64_t key_stride = 0;
  int64_t key_length = 0;
  const bool* mask = nullptr;  ///< [sequences, key_length], true at the keys that may be seen; or null
  int64_t heads = 0;
  int64_t kv_heads = 0;  ///< Each serves a group of neighbouring heads.
  int64_t head_width = 0;
  bool causal = false;  ///< Needs equal lengths.
  double dropout = 0;
  const bool* kept = nullptr;  ///< [sequences, heads, length, key_length]; if null, a hash of `seed` and the place
  std::uint64_t seed = 0;
  int64_t begin = 0;  ///< For `backward`, these hold whole groups.
  int64_t end = 0;
  float* scratch = nullptr;  ///< of `scratch_size` floats
};

struct AttentionKernels {
  int64_t (*scratch_size)(int64_t key_length, int64_t head_width);
  /// `output` is [sequences, length, heads, head_width].
  void (*forward)(const AttentionHeads& heads, float* output);
  /// The gradients lie as `queries` and `keys` do.
  void (*backward)(const AttentionHeads& heads, const float* output_grad, float* query_grad, float* key_grad);
  /// Writes what dropout keeps, in the shape of `AttentionHeads::kept`.
  void (*spell_out_kept)(const AttentionHeads& heads, bool* kept);
};

/// The best for this processor, or null in a build without Highway.
const AttentionKernels* attention_kernels();

}  // namespace tensordict::detail
