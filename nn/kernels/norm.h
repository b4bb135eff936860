#pragma once

// Norms and rotary positions, in one pass forward and one back. Each can be recorded and has every derivative, since
// ATen's operations take whatever the kernels cannot.

#include <ATen/core/Tensor.h>

namespace tensordict::detail {

/// `at::layer_norm` over the last dimension, or without `centre` `at::rms_norm`. The tensors may be undefined.
struct Normalization {
  at::Tensor weight{};
  at::Tensor bias{};
  double eps = 0;
  bool centre = true;
};

at::Tensor normalized(const at::Tensor& x, const Normalization& norm);

/// The angle by which each position turns each pair of a head's features. Both are [T, 1, head width / 2].
/// Feature i of a head is paired with feature i + head width / 2, as in Hugging Face's Llama.
struct Rotation {
  at::Tensor cos{};
  at::Tensor sin{};
};

/// What happens to each head of queries and keys before they meet: a norm, a rotation, or one and then the other.
struct HeadPreparation {
  int64_t heads = 1;
  int64_t kv_heads = 0;
  bool normalizes = false;
  Normalization query_norm{};
  Normalization key_norm{};  ///< With the `eps` and `centre` of the other.
  Rotation rotation{};
};

/// `packed` [..., T, queries, keys and values] holds their heads side by side, and so does the result.
at::Tensor prepared_heads(const at::Tensor& packed, const HeadPreparation& how);

}  // namespace tensordict::detail
