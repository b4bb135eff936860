#include <tensordict/core/support/raw_memory.h>
#include <tensordict/models/train/copies.h>

#include <ATen/ATen.h>

#include <cstring>

namespace tensordict::detail {
namespace {

bool is_one_block(const at::Tensor& tensor) {
  return is_plain_memory(tensor) && tensor.is_cpu() && tensor.is_contiguous() && tensor.numel() > 0;
}

bool are_alike(const at::Tensor& a, const at::Tensor& b) {
  return a.sizes() == b.sizes() && a.dtype() == b.dtype() && a.device() == b.device();
}

}  // namespace

bool TensorCopies::Kept::is_current() const {
  constexpr std::size_t kLarge = 1 << 18;
  return memory != nullptr && tensor.nbytes() > kLarge && are_alike(tensor, copy) &&
         memory == tensor.const_data_ptr() && version == tensor._version();
}

void TensorCopies::take(at::TensorList tensors) {
  kept_.resize(tensors.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    Kept& kept = kept_[i];
    const at::Tensor& tensor = tensors[i];
    const bool is_same = kept.tensor.is_same(tensor);
    if (is_same && kept.is_current()) continue;
    if (!is_same) kept.tensor = tensor;
    if (kept.copy.defined() && are_alike(tensor, kept.copy) && is_one_block(tensor) && is_one_block(kept.copy)) {
      std::memcpy(kept.copy.mutable_data_ptr(), tensor.const_data_ptr(), tensor.nbytes());
    } else {
      kept.copy = tensor.detach().clone();
    }
    const bool is_counted = is_plain_memory(tensor) && !tensor.is_inference();
    kept.memory = is_counted ? tensor.const_data_ptr() : nullptr;
    kept.version = is_counted ? tensor._version() : -1;
  }
}

void TensorCopies::restore() const {
  const at::NoGradGuard no_grad;
  for (const Kept& kept : kept_) {
    if (kept.is_current()) continue;
    if (!are_alike(kept.tensor, kept.copy)) {
      kept.tensor.set_data(kept.copy.clone());
    } else if (is_one_block(kept.tensor) && is_one_block(kept.copy)) {
      // What has not changed keeps its version, and so whatever was derived from it.
      if (std::memcmp(kept.tensor.const_data_ptr(), kept.copy.const_data_ptr(), kept.copy.nbytes()) != 0) {
        kept.tensor.copy_(kept.copy);
      }
    } else if (kept.tensor.is_non_overlapping_and_dense()) {
      kept.tensor.copy_(kept.copy);
    }
  }
}

}  // namespace tensordict::detail
