#pragma once

// Elementwise functions, reductions and transposition, on the terms of dense.h.

#include <cstdint>

namespace tensordict::detail {

/// A function of up to three numbers x, y and z, and of a parameter a, as ATen defines it. Truth is 1 or 0.
/// For a function that ends in `Back`, x is the gradient and y is what ATen's derivative reads.
enum class Formula : std::uint8_t {
  // Of x.
  Copy,
  Relu,
  LeakyRelu,  ///< with the slope a
  Elu,        ///< with the alpha a
  Gelu,
  GeluTanh,
  Silu,
  Tanh,
  Sigmoid,
  Softplus,  ///< with ATen's default beta and threshold
  Exp,
  Log,
  Log1p,
  Sin,
  Cos,
  Sqrt,
  Abs,
  Sign,
  Floor,
  Round,
  // Of x and y.
  Add,  ///< x + a y
  Multiply,
  Divide,
  Minimum,
  Maximum,
  Less,
  LessOrEqual,
  Equal,
  Unequal,
  ThresholdBack,  ///< with the threshold a
  TanhBack,
  SigmoidBack,
  GeluBack,
  GeluTanhBack,
  SiluBack,
  SoftplusBack,
  // Of all three.
  Choose,  ///< y where x is true, and z elsewhere
  Clamp,   ///< x, from y to z
  MultiplyAdd,
};

/// A formula over rows of `width` numbers. The result's row is contiguous, and may be an input's.
struct ElementRows {
  struct Input {
    int64_t row = 0;       ///< From one row to the next.
    bool repeats = false;  ///< Whether a row is one number, repeated, rather than contiguous.
  };
  Formula formula = Formula::Copy;
  double a = 0;
  int64_t width = 0;
  int64_t out_row = 0;
  Input x{};
  Input y{};
  Input z{};
};

enum class Reduction : std::uint8_t { Sum, Largest, Smallest };

/// Reduces the middle of a contiguous [blocks, count, width], and multiplies by `scale`. `count` is at least 1.
struct Reducing {
  Reduction kind = Reduction::Sum;
  int64_t count = 0;
  int64_t width = 1;
  double scale = 1;
};

struct ElementKernels {
  void (*apply)(const ElementRows& how, float* out, const float* x, const float* y, const float* z, int64_t rows);
  void (*reduce)(const Reducing& how, const float* in, float* out, int64_t blocks);
  /// From [rows, columns] to [columns, rows].
  void (*transpose)(const float* from, int64_t from_row, float* to, int64_t to_row, int64_t rows, int64_t columns);
  /// Truth as bytes, to and from floats.
  void (*widen)(const std::uint8_t* from, float* to, int64_t count);
  void (*narrow)(const float* from, std::uint8_t* to, int64_t count);
};

/// The best for this processor, or null in a build without Highway.
const ElementKernels* element_kernels();

}  // namespace tensordict::detail
