#pragma once

// The kernels of small dense networks, over plain floats, on the calling thread. They take any size and alignment,
// touch no memory beyond their operands, allocate nothing, and treat NaN and infinities as ATen does.

#include <cstdint>

namespace tensordict::detail {

/// c = a b + bias, plus what c held before if `accumulate`, which then counts as part of the sum.
struct DenseProduct {
  int64_t rows = 0;
  int64_t depth = 0;
  int64_t columns = 0;
  const float* a = nullptr;  ///< [rows, depth], with any strides, so a transpose costs nothing
  int64_t a_row = 0;
  int64_t a_column = 1;
  const float* b = nullptr;  ///< [depth, columns], with any strides; or from `pack`, if `b_row` is `kPacked`
  int64_t b_row = 0;
  int64_t b_column = 1;
  float* c = nullptr;  ///< [rows, columns], with rows `c_row` apart
  int64_t c_row = 0;
  const float* bias = nullptr;  ///< [columns], or null
  bool accumulate = false;
  bool relu = false;  ///< Whether a ReLU follows.

  static constexpr int64_t kPacked = -1;
  /// Up to so many rows, a b with contiguous columns is read where it lies.
  static constexpr int64_t kFewRows = 4;
};

/// Layer normalisation of each contiguous row, or without `centre` RMS normalisation.
struct RowNorm {
  int64_t width = 0;
  const float* weight = nullptr;  ///< [width], or null
  const float* bias = nullptr;    ///< [width], or null
  float eps = 0;
  bool centre = true;
  float* means = nullptr;   ///< If not null, each row's mean,
  float* scales = nullptr;  ///< and what it was multiplied by: written forward, and read backward.
};

/// The kernels for one instruction set. `out` may be an input, except in a product.
struct DenseKernels {
  void (*multiply)(const DenseProduct& product);
  /// How many floats `pack` writes.
  int64_t (*packed_size)(int64_t depth, int64_t columns);
  /// Lays out b [depth, columns], of any strides, as `multiply` reads it fastest. `out` is aligned to 64 bytes.
  void (*pack)(const float* b, int64_t b_row, int64_t b_column, int64_t depth, int64_t columns, float* out);
  void (*normalize)(const RowNorm& norm, const float* in, float* out, int64_t rows);
  void (*softmax)(const float* in, float* out, int64_t rows, int64_t width, bool logarithm);
};

/// The best for this processor, or null in a build without Highway.
const DenseKernels* dense_kernels();

}  // namespace tensordict::detail
