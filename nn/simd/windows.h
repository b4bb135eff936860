#pragma once

// The product behind convolutions, on the terms of dense.h. It reads a picture's windows where they lie.

#include <cstdint>

namespace tensordict::detail {

/// c = a b + bias, where a's element (r, k) is `a[a_rows[r] + a_depth[k]]`.
struct IndexedProduct {
  int64_t rows = 0;
  int64_t depth = 0;
  int64_t columns = 0;
  const float* a = nullptr;
  const std::int32_t* a_rows = nullptr;
  const std::int32_t* a_depth = nullptr;
  const float* b = nullptr;  ///< [depth, columns], with rows `b_row` apart
  int64_t b_row = 0;
  float* c = nullptr;
  /// Where each row of c starts. With these the result is added to c, whose rows may overlap. Without, c is contiguous.
  const std::int32_t* c_rows = nullptr;
  const float* bias = nullptr;  ///< [columns], or null
};

struct WindowKernels {
  void (*multiply)(const IndexedProduct& product);
};

/// The best for this processor, or null in a build without Highway.
const WindowKernels* window_kernels();

}  // namespace tensordict::detail
