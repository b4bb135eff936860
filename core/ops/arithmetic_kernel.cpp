#include <tensordict/core/index/row_kernel.h>
#include <tensordict/core/ops/arithmetic_kernel.h>

#include <ATen/Parallel.h>
#include <ATen/ScalarOps.h>
#include <ATen/ops/full_like.h>

#include <algorithm>
#include <array>
#include <cmath>

namespace tensordict::detail {
namespace {

/// A number is read from a block that repeats it, so that one loop serves tensors and numbers.
constexpr int64_t kBlock = 128;
constexpr int64_t kElementsPerThread = int64_t{1} << 15;

template <class T>
void calculate_block(LeafFormula formula, const T* a, const T* b, const T* c, T* out, int64_t count) {
  const auto fill = [=](auto element) {
    for (int64_t i = 0; i < count; ++i) out[i] = element(i);
  };
  switch (formula) {
    case LeafFormula::Add:
      return fill([=](int64_t i) { return a[i] + b[i]; });
    case LeafFormula::Subtract:
      return fill([=](int64_t i) { return a[i] - b[i]; });
    case LeafFormula::Multiply:
      return fill([=](int64_t i) { return a[i] * b[i]; });
    case LeafFormula::Divide:
      return fill([=](int64_t i) { return a[i] / b[i]; });
    case LeafFormula::Negate:
      return fill([=](int64_t i) { return -a[i]; });
    case LeafFormula::Lerp:
      // From the nearer end, so that the weights 0 and 1 give the ends exactly.
      return fill([=](int64_t i) {
        const T start = a[i];
        const T end = b[i];
        const bool near_start = std::abs(c[i]) < T{0.5};
        return (near_start ? start : end) + (c[i] - (near_start ? T{0} : T{1})) * (end - start);
      });
    case LeafFormula::AtLeast:
      return fill([=](int64_t i) { return std::isnan(b[i]) ? b[i] : std::max(a[i], b[i]); });
    case LeafFormula::AtMost:
      return fill([=](int64_t i) { return std::isnan(b[i]) ? b[i] : std::min(a[i], b[i]); });
  }
}

template <class T>
void calculate_range(LeafFormula formula, const LeafArguments& arguments, T* out, int64_t begin, int64_t end) {
  std::array<std::array<T, kBlock>, 3> repeated;
  std::array<const T*, 3> inputs{};
  std::array<int64_t, 3> steps{};
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (const at::Scalar* number = arguments[i].number) {
      std::fill_n(repeated[i].begin(), std::min(kBlock, end - begin), static_cast<T>(number->toDouble()));
      inputs[i] = repeated[i].data();
    } else {
      inputs[i] = static_cast<const T*>(arguments[i].tensor.const_data_ptr());
      steps[i] = 1;
    }
  }
  for (int64_t i = begin; i < end; i += kBlock) {
    calculate_block(formula, inputs[0] + i * steps[0], inputs[1] + i * steps[1], inputs[2] + i * steps[2], out + i,
                    std::min(kBlock, end - i));
  }
}

}  // namespace

at::Tensor calculate_with_aten(LeafFormula formula, const LeafArguments& arguments) {
  const at::Tensor a =
      arguments[0].number != nullptr ? at::native::wrapped_scalar_tensor(*arguments[0].number) : arguments[0].tensor;
  const auto with_last = [&](auto function) -> at::Tensor {
    return arguments.back().number != nullptr ? function(*arguments.back().number) : function(arguments.back().tensor);
  };
  switch (formula) {
    case LeafFormula::Add:
      return with_last([&](const auto& b) { return a.add(b); });
    case LeafFormula::Subtract:
      return with_last([&](const auto& b) { return a.sub(b); });
    case LeafFormula::Multiply:
      return with_last([&](const auto& b) { return a.mul(b); });
    case LeafFormula::Divide:
      return with_last([&](const auto& b) { return a.div(b); });
    case LeafFormula::AtLeast:
      return with_last([&](const auto& b) { return a.clamp_min(b); });
    case LeafFormula::AtMost:
      return with_last([&](const auto& b) { return a.clamp_max(b); });
    case LeafFormula::Lerp: {
      const at::Tensor end =
          arguments[1].number != nullptr ? at::full_like(a, *arguments[1].number) : arguments[1].tensor;
      return with_last([&](const auto& weight) { return a.lerp(end, weight); });
    }
    case LeafFormula::Negate:
      break;
  }
  return a.neg();
}

bool fits_arithmetic_kernel(const at::Tensor& like, const LeafArguments& arguments) {
  if (like.scalar_type() != at::kFloat && like.scalar_type() != at::kDouble) return false;
  return std::ranges::all_of(arguments, [&](const LeafArgument& argument) {
    const auto& [tensor, number] = argument;
    if (number != nullptr) return number->isFloatingPoint() || number->isIntegral(/*includeBool=*/false);
    return tensor.dtype() == like.dtype() && is_raw(tensor) && tensor.sizes() == like.sizes();
  });
}

void run_arithmetic_kernel(LeafFormula formula, const LeafArguments& arguments, const at::Tensor& result) {
  void* const out = bytes_for_writing(result);
  const auto run = [&](int64_t begin, int64_t end) {
    if (result.scalar_type() == at::kFloat)
      return calculate_range(formula, arguments, static_cast<float*>(out), begin, end);
    calculate_range(formula, arguments, static_cast<double*>(out), begin, end);
  };
  if (result.numel() <= kElementsPerThread) return run(0, result.numel());
  at::parallel_for(0, result.numel(), kElementsPerThread, run);
}

}  // namespace tensordict::detail
