#pragma once

// What training a small dense network needs besides dense.h, on the same terms.

#include <tensordict/nn/simd/dense.h>

namespace tensordict::detail {

/// The way back through an activation, over `rows` contiguous rows of `width`.
struct ActivationBackward {
  /// One that an MLP can have: from Identity to Softplus, but not GeluTanh.
  Unary activation{};
  int64_t rows = 0;
  int64_t width = 0;
  const float* values = nullptr;  ///< The activation's outputs; its inputs if `slope_needs_input`.
  float* gradient = nullptr;      ///< That of the outputs, which becomes that of the inputs.
  float* sums = nullptr;          ///< [width], to which every row of the result is added; or null
};

constexpr bool slope_needs_input(Unary::Kind kind) { return kind == Unary::Kind::Gelu || kind == Unary::Kind::Silu; }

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
  void (*backward)(const ActivationBackward& step);
  float (*sum_of_squares)(const float* values, int64_t count);
  /// Moments that have all but vanished become 0, since arithmetic on subnormal numbers is slow.
  void (*adam)(const AdamStep& step);
  /// Moves `values` by a `share` of the way to `goal`.
  void (*approach)(float* values, const float* goal, float share, int64_t count);
};

/// The best for this processor, or null in a build without Highway.
const LearningKernels* learning_kernels();

}  // namespace tensordict::detail
