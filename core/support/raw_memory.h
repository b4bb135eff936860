#pragma once

#include <tensordict/core/texts.h>

#include <ATen/core/Tensor.h>

namespace tensordict::detail {

/// Set while this thread's ATen calls are recorded, to be compiled or exported. What a kernel did would not be seen.
inline thread_local bool is_recording = false;

/// Whether the bytes at `data_ptr` are the tensor's values. They are not if it is undefined, sparse, quantised or on
/// the meta device, is negated or conjugated lazily, is one of autograd's zero tensors, which have no memory, or wraps
/// another tensor or holds texts, or while `is_recording`. Every kernel asks this before it touches memory. It says
/// nothing of the device or the strides.
inline bool is_plain_memory(const at::Tensor& tensor) {
  using c10::DispatchKey;
  using c10::DispatchKeySet;
  // What is known to be harmless is listed, so that a key which a later LibTorch adds is refused.
  constexpr DispatchKeySet kHarmless =
      DispatchKeySet({DispatchKey::Dense, DispatchKey::AutogradFunctionality, DispatchKey::ADInplaceOrView}) |
      c10::autocast_dispatch_keyset |
      DispatchKeySet(DispatchKeySet::RAW, c10::full_backend_mask).remove_backend(c10::BackendComponent::MetaBit);
  const DispatchKeySet keys = tensor.key_set();
  return (keys | kHarmless) == kHarmless && keys.has(DispatchKey::Dense) && !is_recording && !is_text(tensor);
}

}  // namespace tensordict::detail
