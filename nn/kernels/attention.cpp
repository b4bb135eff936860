#include <tensordict/core/support/message.h>
#include <tensordict/nn/kernels/attention.h>
#include <tensordict/nn/kernels/dot_product.h>
#include <tensordict/nn/kernels/mark.h>
#include <tensordict/nn/kernels/operands.h>
#include <tensordict/nn/kernels/tasks.h>
#include <tensordict/nn/simd/attention.h>

#include <torch/csrc/autograd/custom_function.h>

namespace tensordict::detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// For a head of up to so many weights ATen draws what dropout keeps, so a seed gives the same run on every path.
constexpr int64_t kMostDrawnWeights = int64_t{256} * 256;

// Between [..., T, heads * width] and [..., heads, T, width].
at::Tensor heads_apart(const at::Tensor& x, int64_t heads) { return x.unflatten(-1, {heads, -1}).transpose(-2, -3); }
at::Tensor heads_together(const at::Tensor& x) { return x.transpose(-2, -3).flatten(-2); }

struct AttentionCall {
  at::Tensor packed;
  at::Tensor memory;
  at::Tensor mask;
  at::Tensor drawn;  // for dropout: bool `weight_sizes()`, true where it keeps a weight, or an int64 seed
  int64_t heads;
  int64_t kv_heads;
  bool causal;
  double dropout;

  const at::Tensor& key_holder() const { return memory.defined() ? memory : packed; }
  int64_t head_width() const { return packed.size(-1) / (memory.defined() ? heads : heads + 2 * kv_heads); }
  int64_t first_key() const { return memory.defined() ? 0 : heads * head_width(); }
  int64_t all_heads() const { return packed.numel() / packed.size(-1) / packed.size(-2) * heads; }
  int64_t forward_flops() const { return 4 * all_heads() * head_width() * packed.size(-2) * key_holder().size(-2); }

  at::DimVector weight_sizes() const {
    at::DimVector sizes(packed.sizes().slice(0, packed.dim() - 2));
    sizes.append({heads, packed.size(-2), key_holder().size(-2)});
    return sizes;
  }

  bool loops_may_read() const {
    return attention_kernels() != nullptr && kernel_may_read(packed, at::kFloat) &&
           (!memory.defined() || kernel_may_read(memory, at::kFloat)) &&
           (!mask.defined() || kernel_may_read(mask, at::kBool));
  }

  // All but the addresses of the inputs.
  AttentionHeads outline() const {
    const bool seeded = drawn.defined() && drawn.scalar_type() == at::kLong;
    return {.query_stride = packed.size(-1),
            .length = packed.size(-2),
            .key_stride = key_holder().size(-1),
            .key_length = key_holder().size(-2),
            .heads = heads,
            .kv_heads = kv_heads,
            .head_width = head_width(),
            .causal = causal,
            .dropout = dropout,
            .kept = drawn.defined() && !seeded ? drawn.const_data_ptr<bool>() : nullptr,
            .seed = seeded ? static_cast<std::uint64_t>(*drawn.const_data_ptr<int64_t>()) : 0};
  }

  AttentionHeads problem() const {
    AttentionHeads whole = outline();
    whole.queries = packed.const_data_ptr<float>();
    whole.keys = key_holder().const_data_ptr<float>() + first_key();
    whole.mask = mask.defined() ? mask.const_data_ptr<bool>() : nullptr;
    return whole;
  }

  // One thread does all of `unit` heads, so the result does not depend on the number of threads.
  template <class Work>
  void for_each_head(const AttentionHeads& whole, int64_t unit, const Work& work) const {
    const AttentionKernels& kernels = *attention_kernels();
    constexpr int64_t kTasksPerThread = 8;
    const int64_t total = all_heads();
    const int64_t step = unit * std::max<int64_t>(total / unit / kTasksPerThread / worker_count(), 1);
    Tasks tasks((total + step - 1) / step);
    on_each_thread([&](int64_t worker) {
      at::Tensor scratch;
      tasks.take(worker, [&](int64_t task) {
        if (!scratch.defined())
          scratch = at::empty({kernels.scratch_size(whole.key_length, whole.head_width)}, at::kFloat);
        AttentionHeads some = whole;
        some.begin = task * step;
        some.end = std::min(some.begin + step, total);
        some.scratch = scratch.data_ptr<float>();
        work(kernels, some);
      });
    });
  }

  AttentionInputs plain_inputs() const {
    const std::vector<at::Tensor> shared = heads_apart(key_holder().slice(-1, first_key()), 2 * kv_heads)
                                               .repeat_interleave(heads / kv_heads, -3)
                                               .chunk(2, -3);
    return {heads_apart(packed.slice(-1, 0, heads * head_width()), heads), shared[0], shared[1],
            mask.defined() ? mask.unsqueeze(-2).unsqueeze(-2) : mask, causal};
  }

  // What dropout multiplies each weight by, if there is any.
  at::Tensor plain_factors() const {
    if (!drawn.defined()) return {};
    at::Tensor kept = drawn;
    if (drawn.scalar_type() == at::kLong) {
      kept = at::empty(weight_sizes(), at::kBool);
      auto* to = kept.data_ptr<bool>();
      for_each_head(outline(), 1, [&](const auto& kernels, const auto& some) { kernels.spell_out_kept(some, to); });
    }
    return kept.to(packed.scalar_type()) / (1 - dropout);
  }

  // The gradients of `packed` and `memory`.
  variable_list plain_backward(const at::Tensor& grad) const {
    const auto [query, keys, values] =
        plain_attention_backward(heads_apart(grad, heads), plain_inputs(), plain_factors());
    const at::Tensor shared = heads_together(at::cat({keys, values}, -3).unflatten(-3, {2 * kv_heads, -1}).sum(-3));
    if (memory.defined()) return {heads_together(query), shared};
    return {at::cat({heads_together(query), shared}, -1), {}};
  }

  variable_list backward(const at::Tensor& grad) const {
    if (!loops_may_read() || !kernel_may_read(grad, at::kFloat)) return plain_backward(grad);
    const KernelMark mark("tensordict::attention_backward", 2 * forward_flops());
    variable_list grads{at::empty_like(packed), memory.defined() ? at::empty_like(memory) : memory};
    const auto* from = grad.const_data_ptr<float>();
    auto* query_grad = grads[0].data_ptr<float>();
    float* key_grad = grads[memory.defined() ? 1 : 0].data_ptr<float>() + first_key();
    for_each_head(problem(), heads / kv_heads,
                  [&](const auto& kernels, const auto& some) { kernels.backward(some, from, query_grad, key_grad); });
    return grads;
  }
};

struct PackedAttention : torch::autograd::Function<PackedAttention> {
  // The first two are those of `call`, where autograd sees them.
  static at::Tensor forward(AutogradContext* context, const at::Tensor& packed,
                            const std::optional<at::Tensor>& /*memory*/, const AttentionCall& call) {
    context->save_for_backward({packed, call.memory, call.mask, call.drawn});
    context->saved_data["settings"] = std::tuple(call.heads, call.kv_heads, call.causal, call.dropout);
    const KernelMark mark("tensordict::attention", call.forward_flops());
    at::DimVector sizes(packed.sizes());
    sizes.back() = call.heads * call.head_width();
    at::Tensor output = at::empty(sizes, packed.options());
    auto* to = output.data_ptr<float>();
    call.for_each_head(call.problem(), 1, [&](const auto& kernels, const auto& some) { kernels.forward(some, to); });
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const auto settings = context->saved_data["settings"].toTupleRef().elements().asArrayRef();
    const AttentionCall call{saved[0],
                             saved[1],
                             saved[2],
                             saved[3],
                             settings[0].toInt(),
                             settings[1].toInt(),
                             settings[2].toBool(),
                             settings[3].toDouble()};
    variable_list result = call.backward(grads[0].contiguous());
    result.emplace_back();
    return result;
  }
};

void check_shapes(const AttentionCall& call) {
  const at::Tensor& keys = call.key_holder();
  const auto leading = [](const at::Tensor& x, int64_t but) { return x.sizes().slice(0, x.dim() - but); };
  if (call.heads % call.kv_heads != 0 || keys.size(-1) != call.first_key() + 2 * call.kv_heads * call.head_width() ||
      (call.memory.defined() && call.packed.size(-1) % call.heads != 0) || keys.numel() == 0 ||
      leading(keys, 2) != leading(call.packed, 2) || (call.causal && call.memory.defined())) {
    fail<ShapeError>("attention: queries in ", call.packed.sizes(), " and keys in ", keys.sizes(), " do not fit ",
                     call.heads, call.causal ? " causal" : "", " heads in ", call.kv_heads, " groups");
  }
  if (call.mask.defined() && (!call.mask.is_cpu() || call.mask.sizes() != leading(keys, 1))) {
    fail<ShapeError>("attention: a mask of shape ", call.mask.sizes(), " on ", call.mask.device(), " does not fit ",
                     keys.sizes());
  }
}

}  // namespace

bool packed_attention_supports(const at::Tensor& packed) {
  return attention_kernels() != nullptr && !is_recording && packed.is_cpu() && packed.scalar_type() == at::kFloat &&
         packed.numel() > 0;
}

at::Tensor packed_attention(const at::Tensor& packed, int64_t heads, const at::Tensor& mask, bool causal,
                            const AttentionExtras& extras) {
  AttentionCall call{.packed = packed.contiguous(),
                     .memory = extras.memory.defined() ? extras.memory.contiguous() : extras.memory,
                     // A copy, as in ATen, so that the caller may reuse the mask before the backward pass.
                     .mask = mask.defined() ? mask.clone(at::MemoryFormat::Contiguous) : mask,
                     .drawn = {},
                     .heads = heads,
                     .kv_heads = extras.kv_heads > 0 ? extras.kv_heads : heads,
                     .causal = causal,
                     .dropout = extras.dropout};
  check_shapes(call);
  const bool fits = [&] {
    const at::NoGradGuard no_grad;  // as inside the Function
    return call.loops_may_read();
  }();
  if (call.dropout > 0) {
    call.drawn = fits && packed.size(-2) * call.key_holder().size(-2) > kMostDrawnWeights
                     ? at::empty({}, at::kLong).random_()
                     : at::empty(call.weight_sizes(), at::kBool).bernoulli_(1 - call.dropout);
  }
  if (!fits) return heads_together(plain_attention(call.plain_inputs(), call.plain_factors()));
  return PackedAttention::apply(call.packed, if_defined(call.memory), call);
}

}  // namespace tensordict::detail
