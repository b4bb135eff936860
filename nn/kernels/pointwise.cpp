#include <tensordict/nn/kernels/mark.h>
#include <tensordict/nn/kernels/operands.h>
#include <tensordict/nn/kernels/pointwise.h>
#include <tensordict/nn/simd/pointwise.h>

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

namespace tensordict::detail {
namespace {

// Undefined if the kernel does not apply.
at::Tensor run(Pass pass, const at::Tensor& x, const at::Tensor& grad, at::ScalarType dtype) {
  constexpr int64_t kGrain = 16384;
  const PointwiseKernels* kernels = pointwise_kernels();
  if (kernels == nullptr || !kernel_may_read(x, at::kFloat)) return {};
  if (grad.defined() && (!kernel_may_read(grad, at::kFloat) || grad.sizes() != x.sizes())) return {};
  if (dtype != at::kFloat && dtype != at::kBFloat16) return {};
  const bool in_place = grad.defined() && dtype == at::kFloat;
  if (in_place) grad.unsafeGetTensorImpl()->bump_version();
  at::Tensor output = in_place ? grad : at::empty(x.sizes(), dtype);
  const auto* from = x.const_data_ptr<float>();
  const float* grads = grad.defined() ? grad.const_data_ptr<float>() : from;
  void* to = output.data_ptr();
  at::parallel_for(0, x.numel(), kGrain, [&](int64_t begin, int64_t end) {
    if (dtype == at::kFloat) {
      kernels->to_float(pass, from + begin, grads + begin, static_cast<float*>(to) + begin, end - begin);
    } else {
      kernels->to_bfloat16(pass, from + begin, grads + begin, static_cast<std::uint16_t*>(to) + begin, end - begin);
    }
  });
  return output;
}

}  // namespace

at::Tensor rounded(const at::Tensor& x, at::ScalarType dtype) {
  if (x.scalar_type() == dtype) return x;
  const KernelMark mark("tensordict::round");
  const at::Tensor output = run(Pass::Copy, x, {}, dtype);
  return output.defined() ? output : x.to(dtype);
}

at::Tensor rounded_gelu(const at::Tensor& x, at::ScalarType dtype) {
  const KernelMark mark("tensordict::gelu");
  const at::Tensor output = run(Pass::Gelu, x, {}, dtype);
  return output.defined() ? output : at::gelu(x).to(dtype);
}

at::Tensor rounded_gelu_backward(const at::Tensor& grad, const at::Tensor& x, at::ScalarType dtype) {
  const KernelMark mark("tensordict::gelu_backward");
  const at::Tensor output = run(Pass::GeluBackward, x, grad, dtype);
  return output.defined() ? output : at::gelu_backward(grad, x).to(dtype);
}

}  // namespace tensordict::detail
