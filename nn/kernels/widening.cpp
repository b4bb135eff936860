#include <tensordict/nn/kernels/mark.h>
#include <tensordict/nn/kernels/operands.h>
#include <tensordict/nn/kernels/widening.h>
#include <tensordict/nn/simd/widening.h>

#include <ATen/Parallel.h>
#include <ATen/ops/linear.h>

namespace tensordict::detail {

at::Tensor widening_linear(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias) {
  const WideningKernel kernel = widening_kernel();
  const at::Tensor x = input.contiguous();
  if (kernel == nullptr || x.numel() == 0 || !kernel_may_read(x, at::kFloat) ||
      !kernel_may_read(weight, weight.scalar_type())) {
    return at::linear(input, weight.to(at::kFloat), bias.defined() ? bias.to(at::kFloat) : bias);
  }
  const int64_t columns = weight.size(0);
  const int64_t depth = weight.size(1);
  const KernelMark mark("tensordict::widening_linear", 2 * x.numel() * columns, weight);
  at::DimVector sizes(x.sizes());
  sizes.back() = columns;
  at::Tensor result = x.new_empty(sizes);
  const WideningProduct whole{.rows = x.numel() / depth,
                              .depth = depth,
                              .in = x.const_data_ptr<float>(),
                              .weight = static_cast<const std::uint16_t*>(weight.const_data_ptr()),
                              .is_bfloat16 = weight.scalar_type() == at::kBFloat16,
                              .out = result.mutable_data_ptr<float>(),
                              .out_row = columns};
  constexpr int64_t kWorkOfThread = 1 << 15;  // multiply-adds
  at::parallel_for(0, columns, 1 + kWorkOfThread / x.numel(), [&](int64_t begin, int64_t end) {
    WideningProduct part = whole;
    part.columns = end - begin;
    part.weight += begin * depth;
    part.out += begin;
    kernel(part);
  });
  return bias.defined() ? result.add_(bias) : result;
}

}  // namespace tensordict::detail
