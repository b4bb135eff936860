#pragma once

// Which tensors a tuned kernel may take. It leaves all others to its plain path, whose ATen operations understand every
// tensor and have derivatives of every order.

#include <tensordict/core/support/raw_memory.h>

#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>

namespace tensordict::detail {

/// Whether any of the tensors carries a forward-mode derivative, which a `torch::autograd::Function` cannot pass on.
template <class... Tensors>
bool has_tangent(const Tensors&... tensors) {
  return ((tensors.defined() && tensors._fw_grad(/*level=*/0).defined()) || ...);
}

/// As a `torch::autograd::Function` takes an input that may be absent.
inline std::optional<at::Tensor> if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

/// Whether the tensor is contiguous CPU memory of `dtype`, and autograd need not see what is computed from it.
inline bool kernel_may_read(const at::Tensor& tensor, at::ScalarType dtype) {
  return is_plain_memory(tensor) && tensor.is_cpu() && tensor.scalar_type() == dtype && tensor.is_contiguous() &&
         !(tensor.requires_grad() && at::GradMode::is_enabled()) && !has_tangent(tensor);
}

}  // namespace tensordict::detail
