#pragma once

#include <tensordict/core/support/raw_memory.h>

#include <ATen/Functions.h>

#include <span>

namespace tensordict::detail {

/// `tensor` on the CPU, contiguous and safe to read through `data_ptr`. Copies only if it must.
inline at::Tensor readable(const at::Tensor& tensor, at::ScalarType dtype) {
  if (is_plain_memory(tensor) && tensor.is_cpu() && tensor.scalar_type() == dtype && tensor.is_contiguous())
    return tensor;
  at::Tensor moved = tensor.to(at::kCPU, dtype).contiguous();
  return is_plain_memory(moved) ? moved : at::empty(moved.sizes(), dtype).copy_(moved);
}

/// The elements of a `readable` tensor of float32.
inline std::span<float> floats_in(const at::Tensor& tensor) {
  return {tensor.data_ptr<float>(), static_cast<std::size_t>(tensor.numel())};
}

}  // namespace tensordict::detail
