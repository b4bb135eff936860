#include <tensordict/nn/optim/gradients.h>
#include <tensordict/nn/optim/quick.h>

#include <algorithm>

namespace tensordict::detail {

void KeptGradients::clear(at::TensorList weights) {
  // Large gradients would add to the forward pass's memory, and cost two more passes over them.
  const bool keeps = !has_many_weights(weights);
  cleared_.assign(weights.size(), {});
  for (std::size_t i = 0; i < weights.size(); ++i) {
    at::Tensor& gradient = weights[i].mutable_grad();
    if (!keeps || !is_plain_floats(gradient) || gradient.use_count() > 1 || gradient.storage().use_count() > 1 ||
        gradient.requires_grad() || gradient.is_inference() || gradient.sizes() != weights[i].sizes()) {
      gradient.reset();
      continue;
    }
    std::fill_n(static_cast<float*>(gradient.mutable_data_ptr()), gradient.numel(), 0.F);
    cleared_[i] = {gradient.unsafeGetTensorImpl(), gradient._version()};
  }
}

void KeptGradients::drop_unwritten(at::TensorList weights) {
  for (std::size_t i = 0; i < cleared_.size(); ++i) {
    at::Tensor& gradient = weights[i].mutable_grad();
    if (gradient.unsafeGetTensorImpl() != cleared_[i].gradient || !is_plain_floats(gradient) ||
        gradient.is_inference() || gradient._version() != cleared_[i].version) {
      continue;
    }
    // A write through a pointer is not counted.
    const auto* const values = gradient.const_data_ptr<float>();
    if (std::all_of(values, values + gradient.numel(), [](float value) { return value == 0; })) gradient.reset();
  }
  cleared_.clear();
}

}  // namespace tensordict::detail
