#pragma once

// Attention over short sequences, on the terms of dense.h. One head would leave most of a vector idle, so each lane
// takes a head of its own.

#include <cstdint>

namespace tensordict::detail {

/// [sequences, heads, positions, a contiguous last dimension]
struct HeadRows {
  float* data = nullptr;
  int64_t sequence = 0;
  int64_t head = 0;
  int64_t position = 0;
};

struct ShortAttention {
  /// The most positions, and the most of them times the width.
  static constexpr int64_t kLongest = 32;
  static constexpr int64_t kLargest = 512;

  int64_t sequences = 0;
  int64_t heads = 0;
  int64_t length = 0;
  int64_t key_length = 0;
  int64_t width = 0;
  float scale = 1;
  bool causal = false;
  HeadRows queries{};
  HeadRows keys{};
  HeadRows values{};
  HeadRows mask{};    ///< What is added to each query's scores, or null. A query that sees no key gets zeros.
  HeadRows output{};  ///< For `backward`, its gradient.
};

struct ShortAttentionKernels {
  /// In floats.
  int64_t (*scratch_size)(const ShortAttention& problem);
  void (*forward)(const ShortAttention& problem, float* scratch);
  /// `grads` are those of the queries, the keys and the values.
  void (*backward)(const ShortAttention& problem, const HeadRows* grads, float* scratch);
};

/// The best for this processor, or null in a build without Highway.
const ShortAttentionKernels* short_attention_kernels();

}  // namespace tensordict::detail
