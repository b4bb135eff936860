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

at::Tensor rounded_activation(FusedActivation activation, const at::Tensor& x, at::ScalarType dtype) {
  const bool is_gelu = activation == FusedActivation::Gelu;
  const KernelMark mark(is_gelu ? "tensordict::gelu" : "tensordict::squared_relu");
  const at::Tensor output = run(forward_pass(activation), x, {}, dtype);
  return output.defined() ? output : (is_gelu ? at::gelu(x) : x.relu().square()).to(dtype);
}

at::Tensor rounded_activation_backward(FusedActivation activation, const at::Tensor& grad, const at::Tensor& x,
                                       at::ScalarType dtype) {
  const bool is_gelu = activation == FusedActivation::Gelu;
  const KernelMark mark(is_gelu ? "tensordict::gelu_backward" : "tensordict::squared_relu_backward");
  const at::Tensor output = run(is_gelu ? Pass::GeluBackward : Pass::SquaredReluBackward, x, grad, dtype);
  return output.defined() ? output : (is_gelu ? at::gelu_backward(grad, x) : grad * x.relu() * 2).to(dtype);
}

}  // namespace tensordict::detail
