#pragma once

// A linear layer whose weights are stored in 16 bits, in float32 arithmetic, on the calling thread.

#include <cstdint>

namespace tensordict::detail {

/// out = in times the transpose of weight. Each result is summed in the same order, whatever the rows and columns.
struct WideningProduct {
  int64_t rows = 0;
  int64_t depth = 0;
  int64_t columns = 0;
  const float* in = nullptr;              ///< [rows, depth]
  const std::uint16_t* weight = nullptr;  ///< [columns, depth]
  bool is_bfloat16 = true;                ///< or else float16
  float* out = nullptr;                   ///< [rows, columns], with rows `out_row` apart
  int64_t out_row = 0;
};

using WideningKernel = void (*)(const WideningProduct& product);

/// The best for this processor, or null in a build without Highway.
WideningKernel widening_kernel();

}  // namespace tensordict::detail
