#pragma once

// The loops of kernels/pointwise.h, on the calling thread.

#include <cstdint>

namespace tensordict::detail {

enum class Pass : std::uint8_t { Copy, Gelu, GeluBackward, SquaredRelu, SquaredReluBackward };

/// Only the backward passes read `grad`. `out` may be an input.
struct PointwiseKernels {
  void (*to_float)(Pass pass, const float* x, const float* grad, float* out, int64_t count);
  /// Writes the bits of the nearest bfloat16, ties to even.
  void (*to_bfloat16)(Pass pass, const float* x, const float* grad, std::uint16_t* out, int64_t count);
  /// For `Gelu` or `SquaredRelu`: writes the function to `out`, and its slope over `x`.
  void (*with_slope)(Pass pass, float* x, float* out, int64_t count);
};

/// The best for this processor, or null in a build without Highway.
const PointwiseKernels* pointwise_kernels();

}  // namespace tensordict::detail
