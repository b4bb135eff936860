#include <tensordict/nn/kernels/dot_product.h>
#include <tensordict/nn/kernels/operands.h>
#include <tensordict/nn/support/eager.h>
#include <tensordict/nn/support/one_call.h>

#include <ATen/TensorOperators.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/csrc/autograd/custom_function.h>

#include <cmath>
#include <limits>

namespace tensordict::detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

double score_scale(const AttentionInputs& inputs) { return 1 / std::sqrt(static_cast<double>(inputs.query.size(-1))); }

// [..., heads, T, S]
at::Tensor attention_weights(const AttentionInputs& inputs) {
  constexpr double kHidden = -std::numeric_limits<double>::infinity();
  at::Tensor scores = inputs.query.matmul(inputs.keys.mT()) * score_scale(inputs);
  if (inputs.visible.defined()) scores = scores.where(inputs.visible, kHidden);
  if (inputs.causal) {
    const at::Tensor pairs = at::ones({scores.size(-2), scores.size(-1)}, scores.options().dtype(at::kBool));
    scores = scores.where(pairs.tril(), kHidden);
  }
  return at::_safe_softmax(scores, -1);
}

at::Tensor scaled(const at::Tensor& x, const at::Tensor& factors) { return factors.defined() ? x * factors : x; }

// Passes on the result of a fused kernel. Its gradient goes back to that kernel, unless it is to be differentiated or
// is a zero tensor.
struct BypassForDerivatives : torch::autograd::Function<BypassForDerivatives> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& result, const at::Tensor& query,
                            const at::Tensor& keys, const at::Tensor& values, const std::optional<at::Tensor>& visible,
                            bool causal) {
    // A copy, as in ATen, so that the caller may reuse the mask before the backward pass.
    context->save_for_backward({query, keys, values, visible ? visible->clone() : at::Tensor()});
    context->saved_data["causal"] = causal;
    return result;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    if (!at::GradMode::is_enabled() && !has_tangent(grads[0]) && !grads[0]._is_zerotensor()) {
      return {grads[0], {}, {}, {}, {}, {}};
    }
    const variable_list saved = context->get_saved_variables();
    const auto [query, keys, values] = plain_attention_backward(
        grads[0], {saved[0], saved[1], saved[2], saved[3], context->saved_data["causal"].toBool()});
    return {{}, query, keys, values, {}, {}};
  }
};

at::Tensor attention_call(const at::Tensor& query, const at::Tensor& keys, const at::Tensor& values,
                          const std::optional<at::Tensor>& visible, bool causal, double dropout) {
  return dot_product_attention({query, keys, values, visible.value_or(at::Tensor()), causal}, dropout);
}

}  // namespace

at::Tensor dot_product_attention(const AttentionInputs& inputs, double dropout) {
  const auto& [query, keys, values, visible, causal] = inputs;
  if (is_sketching() && dropout == 0) {
    return as_one_call<attention_call>("attention").call(query, keys, values, if_defined(visible), causal, dropout);
  }
  // The fused kernels of LibTorch 2.11 misread autograd's zero tensors. A recording keeps attention as one call.
  const bool has_zeros = !is_recording && (query._is_zerotensor() || keys._is_zerotensor() || values._is_zerotensor());
  if (dropout == 0 && (has_zeros || has_tangent(query, keys, values))) return plain_attention(inputs);
  const std::optional<at::Tensor> mask = if_defined(visible);
  at::Tensor result = at::scaled_dot_product_attention(query, keys, values, mask, dropout, causal);
  // Only the kernel knows which weights it dropped. On the CPU, dropout runs on ATen's plain path anyway.
  if (dropout != 0 || is_recording || !result.requires_grad()) return result;
  return BypassForDerivatives::apply(result, query, keys, values, mask, causal);
}

at::Tensor plain_attention(const AttentionInputs& inputs, const at::Tensor& factors) {
  const c10::impl::ExcludeDispatchKeyGuard full_precision(c10::autocast_dispatch_keyset);
  return scaled(attention_weights(inputs), factors).matmul(inputs.values);
}

std::array<at::Tensor, 3> plain_attention_backward(const at::Tensor& grad, const AttentionInputs& inputs,
                                                   const at::Tensor& factors) {
  const c10::impl::ExcludeDispatchKeyGuard full_precision(c10::autocast_dispatch_keyset);
  const at::Tensor weights = attention_weights(inputs);
  const at::Tensor result_grad = grad.to(weights.scalar_type());
  const at::Tensor weight_grad = scaled(result_grad.matmul(inputs.values.mT()), factors);
  const at::Tensor score_grad = weights * (weight_grad - (weights * weight_grad).sum(-1, true)) * score_scale(inputs);
  return {score_grad.matmul(inputs.keys), score_grad.mT().matmul(inputs.query),
          scaled(weights, factors).mT().matmul(result_grad)};
}

}  // namespace tensordict::detail
