#pragma once

// Arithmetic on one leaf: by ATen, and by a CPU kernel for where ATen's call would cost more than the work.

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include <cstdint>

namespace tensordict::detail {

/// Negate takes one argument, Lerp three, and the others two.
enum class LeafFormula : std::uint8_t { Add, Subtract, Multiply, Divide, Negate, Lerp, AtLeast, AtMost };

/// A tensor, or else a number.
struct LeafArgument {
  at::Tensor tensor{};
  const at::Scalar* number = nullptr;
};
/// The first is a tensor, unless the formula is one of the four operators and the second is.
using LeafArguments = c10::SmallVector<LeafArgument, 3>;

/// The reference. Tensors broadcast.
at::Tensor calculate_with_aten(LeafFormula formula, const LeafArguments& arguments);

/// Whether all tensors are raw, and have the shape and the dtype of `like`, which is float32 or float64.
bool fits_arithmetic_kernel(const at::Tensor& like, const LeafArguments& arguments);

/// `result` is raw and fits. It may be one of the arguments, but overlaps none in part.
void run_arithmetic_kernel(LeafFormula formula, const LeafArguments& arguments, const at::Tensor& result);

}  // namespace tensordict::detail
