#include <tensordict/core/support/message.h>
#include <tensordict/nn/kernels/attention.h>
#include <tensordict/nn/kernels/dot_product.h>
#include <tensordict/nn/kernels/mark.h>
#include <tensordict/nn/kernels/operands.h>
#include <tensordict/nn/simd/attention.h>

#include <ATen/Parallel.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>

namespace tensordict::detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Beyond this, a head no longer stays in the cache, and ATen's blocked kernel takes over.
constexpr int64_t kMaxHeadFloats = int64_t{1024} * 64;

// One thread does all of a head, so the result does not depend on the number of threads.
template <class Work>
void for_each_head(const at::Tensor& packed, int64_t heads, const at::Tensor& mask, bool causal, const Work& work) {
  const AttentionKernels& kernels = *attention_kernels();
  const AttentionHeads all{.packed = packed.const_data_ptr<float>(),
                           .mask = mask.defined() ? mask.const_data_ptr<bool>() : nullptr,
                           .length = packed.size(-2),
                           .heads = heads,
                           .head_width = packed.size(-1) / 3 / heads,
                           .causal = causal};
  at::parallel_for(0, packed.numel() / packed.size(-1) / all.length * heads, 1, [&](int64_t begin, int64_t end) {
    const at::Tensor scratch = at::empty({kernels.scratch_size(all.length, all.head_width)}, at::kFloat);
    AttentionHeads some = all;
    some.begin = begin;
    some.end = end;
    some.scratch = scratch.data_ptr<float>();
    work(kernels, some);
  });
}

bool loops_may_read(const at::Tensor& packed, const at::Tensor& mask) {
  return attention_kernels() != nullptr && kernel_may_read(packed, at::kFloat) &&
         (!mask.defined() || kernel_may_read(mask, at::kBool));
}

// Between [..., T, heads * width] and [..., heads, T, width].
at::Tensor heads_apart(const at::Tensor& x, int64_t heads) { return x.unflatten(-1, {heads, -1}).transpose(-2, -3); }
at::Tensor heads_together(const at::Tensor& x) { return x.transpose(-2, -3).flatten(-2); }

AttentionInputs unpack(const at::Tensor& packed, int64_t heads, const at::Tensor& mask, bool causal) {
  const std::vector<at::Tensor> parts = heads_apart(packed, 3 * heads).chunk(3, -3);
  return {parts[0], parts[1], parts[2], mask.defined() ? mask.unsqueeze(-2).unsqueeze(-2) : mask, causal};
}

struct PackedAttention : torch::autograd::Function<PackedAttention> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& packed, int64_t heads,
                            const std::optional<at::Tensor>& given_mask, bool causal) {
    const at::Tensor mask = given_mask.value_or(at::Tensor());
    context->save_for_backward({packed, mask});
    context->saved_data["heads"] = heads;
    context->saved_data["causal"] = causal;
    const KernelMark mark("tensordict::attention", 4 * packed.numel() / 3 * packed.size(-2));
    at::DimVector sizes(packed.sizes());
    sizes.back() /= 3;
    at::Tensor output = at::empty(sizes, packed.options());
    auto* data = output.data_ptr<float>();
    for_each_head(packed, heads, mask, causal,
                  [&](const auto& kernels, const auto& some) { kernels.forward(some, data); });
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const auto& [packed, mask] = std::tie(saved[0], saved[1]);
    const int64_t heads = context->saved_data["heads"].toInt();
    const bool causal = context->saved_data["causal"].toBool();
    const at::Tensor output_grad = grads[0].contiguous();
    if (!loops_may_read(packed, mask) || !kernel_may_read(output_grad, at::kFloat)) {
      const auto parts = plain_attention_backward(heads_apart(output_grad, heads), unpack(packed, heads, mask, causal));
      return {heads_together(at::cat(parts, -3)), {}, {}, {}};
    }
    const KernelMark mark("tensordict::attention_backward", 8 * packed.numel() / 3 * packed.size(-2));
    const at::Tensor packed_grad = at::empty_like(packed);
    const auto* from = output_grad.const_data_ptr<float>();
    auto* to = packed_grad.data_ptr<float>();
    for_each_head(packed, heads, mask, causal,
                  [&](const auto& kernels, const auto& some) { kernels.backward(some, from, to); });
    return {packed_grad, {}, {}, {}};
  }
};

}  // namespace

bool packed_attention_supports(const at::Tensor& packed, int64_t heads) {
  // A narrow head is padded to a vector.
  const int64_t head_width = std::max<int64_t>(packed.size(-1) / 3 / heads, 16);
  return attention_kernels() != nullptr && !is_recording && packed.is_cpu() && packed.scalar_type() == at::kFloat &&
         packed.numel() > 0 && packed.size(-2) * head_width <= kMaxHeadFloats;
}

at::Tensor packed_attention(const at::Tensor& packed, int64_t heads, const at::Tensor& mask, bool causal) {
  if (mask.defined() && (!mask.is_cpu() || mask.sizes() != packed.sizes().slice(0, packed.dim() - 1))) {
    fail<ShapeError>("attention: a mask of shape ", mask.sizes(), " on ", mask.device(), " does not fit ",
                     packed.sizes());
  }
  const at::Tensor rows = packed.contiguous();
  // A copy, as in ATen, so that the caller may reuse the mask before the backward pass.
  const at::Tensor seen = mask.defined() ? mask.clone(at::MemoryFormat::Contiguous) : mask;
  const auto fits = [&] {
    const at::NoGradGuard no_grad;  // as inside the Function
    return loops_may_read(rows, seen);
  };
  if (!fits()) return heads_together(plain_attention(unpack(rows, heads, seen, causal)));
  return PackedAttention::apply(rows, heads, seen.defined() ? std::optional(seen) : std::nullopt, causal);
}

}  // namespace tensordict::detail
