#pragma once

// The arithmetic of an optimizer's step, on the terms of dense.h.

#include <tensordict/nn/simd/dense.h>

namespace tensordict::detail {

/// One step of AdamW on `count` weights.
struct AdamStep {
  int64_t count = 0;
  float* weights = nullptr;
  const float* gradient = nullptr;
  float* exp_avg = nullptr;
  float* exp_avg_sq = nullptr;
  float gradient_factor = 1;
  float kept = 1;              ///< The share of each weight that decay leaves.
  float new_share = 0;         ///< 1 - beta1
  float new_square_share = 0;  ///< 1 - beta2
  /// A weight moves by `rate * exp_avg / (sqrt(exp_avg_sq) + eps)`, so these two hold the bias corrections.
  float rate = 0;
  float eps = 0;
};

struct LearningKernels {
  float (*sum_of_squares)(const float* values, int64_t count);
  /// Moments that have all but vanished become 0, since arithmetic on subnormal numbers is slow.
  void (*adam)(const AdamStep& step);
  /// Moves `values` by a `share` of the way to `goal`.
  void (*approach)(float* values, const float* goal, float share, int64_t count);
};

/// The best for this processor, or null in a build without Highway.
const LearningKernels* learning_kernels();

}  // namespace tensordict::detail
