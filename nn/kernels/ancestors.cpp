#include <tensordict/nn/kernels/ancestors.h>
#include <tensordict/nn/kernels/mark.h>
#include <tensordict/nn/kernels/operands.h>
#include <tensordict/nn/kernels/tasks.h>
#include <tensordict/nn/simd/ancestors.h>

#include <ATen/ATen.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include <cmath>

namespace tensordict::detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct AncestorCall {
  at::Tensor packed;
  Ancestry forest;
  at::Tensor starts;  // these two as in AncestorHeads, if there is dropout
  at::Tensor kept;
  int64_t heads;
  int64_t kv_heads;
  double dropout;

  int64_t nodes() const { return packed.size(0); }
  int64_t head_width() const { return packed.size(1) / (heads + 2 * kv_heads); }
  int64_t pairs() const { return forest.depths.sum().item<int64_t>() + nodes(); }
  int64_t forward_flops() const { return 4 * pairs() * heads * head_width(); }

  bool loops_may_read() const {
    return ancestor_kernels() != nullptr && kernel_may_read(packed, at::kFloat) &&
           kernel_may_read(forest.parents, at::kLong) && kernel_may_read(forest.depths, at::kLong);
  }

  AncestorHeads problem() const {
    return {.packed = packed.const_data_ptr<float>(),
            .parents = forest.parents.const_data_ptr<int64_t>(),
            .depths = forest.depths.const_data_ptr<int64_t>(),
            .heads = heads,
            .kv_heads = kv_heads,
            .head_width = head_width(),
            .dropout = dropout,
            .kept = kept.defined() ? kept.const_data_ptr<bool>() : nullptr,
            .starts = kept.defined() ? starts.const_data_ptr<int64_t>() : nullptr,
            .end_node = nodes(),
            .end_head = heads};
  }

  at::Tensor forward() const {
    constexpr int64_t kNodesOfTask = 256;
    const KernelMark mark("tensordict::ancestor_attention", forward_flops());
    at::Tensor output = at::empty({nodes(), heads * head_width()}, packed.options());
    auto* const to = output.data_ptr<float>();
    share_out((nodes() + kNodesOfTask - 1) / kNodesOfTask, [&, whole = problem()](int64_t task) {
      AncestorHeads some = whole;
      some.first_node = task * kNodesOfTask;
      some.end_node = std::min(some.first_node + kNodesOfTask, whole.end_node);
      ancestor_kernels()->forward(some, to);
    });
    return output;
  }

  // Nodes share their ancestors, so threads take heads of their own. The sums then do not depend on their number.
  at::Tensor backward(const at::Tensor& grad) const {
    const KernelMark mark("tensordict::ancestor_attention_backward", 2 * forward_flops());
    at::Tensor result = at::zeros_like(packed);
    const auto* const from = grad.const_data_ptr<float>();
    auto* const to = result.data_ptr<float>();
    at::parallel_for(0, kv_heads, 1, [&, whole = problem()](int64_t begin, int64_t end) {
      AncestorHeads some = whole;
      some.first_head = begin * (heads / kv_heads);
      some.end_head = end * (heads / kv_heads);
      ancestor_kernels()->backward(some, from, to);
    });
    return result;
  }

  // The rows of the node and of the ancestor in each pair.
  std::pair<at::Tensor, at::Tensor> list_pairs() const {
    std::vector<at::Tensor> below{at::arange(nodes(), forest.parents.options())};
    std::vector<at::Tensor> above = below;
    while (above.back().numel() > 0) {
      const at::Tensor next = forest.parents.index_select(0, above.back());
      below.push_back(below.back().masked_select(next >= 0));
      above.push_back(next.masked_select(next >= 0));
    }
    return {at::cat(below), at::cat(above)};
  }

  at::Tensor plain() const {
    const c10::impl::ExcludeDispatchKeyGuard full_precision(c10::autocast_dispatch_keyset);
    const auto [below, above] = list_pairs();
    const int64_t group = heads / kv_heads;
    const std::vector<at::Tensor> parts =
        packed.unflatten(1, {heads + 2 * kv_heads, head_width()}).split_with_sizes({heads, kv_heads, kv_heads}, 1);
    const at::Tensor queries = parts[0].unflatten(1, {kv_heads, group});
    const at::Tensor scores =  // [pairs, kv_heads, group]
        (queries.index_select(0, below) * parts[1].index_select(0, above).unsqueeze(2)).sum(-1) /
        std::sqrt(head_width());
    const at::Tensor zeros = at::zeros({nodes(), kv_heads, group}, packed.options());
    const at::Tensor best = zeros.scatter_reduce(0, below.view({-1, 1, 1}).expand_as(scores), scores.detach(), "amax",
                                                 /*include_self=*/false);
    at::Tensor weights = (scores - best.index_select(0, below)).exp();
    weights = weights / zeros.index_add(0, below, weights).index_select(0, below);
    if (kept.defined()) {
      const at::Tensor places = starts.index_select(0, below) + forest.depths.index_select(0, above);
      weights = weights * kept.index_select(0, places).view_as(weights) / (1 - dropout);
    }
    const at::Tensor terms = weights.unsqueeze(-1) * parts[2].index_select(0, above).unsqueeze(2);
    return at::zeros(queries.sizes(), packed.options()).index_add(0, below, terms).flatten(1);
  }
};

struct AncestorAttention : torch::autograd::Function<AncestorAttention> {
  // `packed` is that of `call`, where autograd sees it.
  static at::Tensor forward(AutogradContext* context, const at::Tensor& packed, const AncestorCall& call) {
    context->save_for_backward({packed, call.forest.parents, call.forest.depths, call.starts, call.kept});
    context->saved_data["settings"] = std::tuple(call.heads, call.kv_heads, call.dropout);
    return call.forward();
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const auto settings = context->saved_data["settings"].toTupleRef().elements().asArrayRef();
    const AncestorCall call{saved[0],
                            {saved[1], saved[2]},
                            saved[3],
                            saved[4],
                            settings[0].toInt(),
                            settings[1].toInt(),
                            settings[2].toDouble()};
    const at::Tensor grad = grads[0].contiguous();
    if (call.loops_may_read() && kernel_may_read(grad, at::kFloat)) return {call.backward(grad), {}};
    const bool is_recorded = at::GradMode::is_enabled();
    const at::AutoGradMode differentiable(true);
    return {torch::autograd::grad({call.plain()}, {call.packed}, {grad}, is_recorded, is_recorded)[0], {}};
  }
};

}  // namespace

at::Tensor ancestor_attention(const at::Tensor& packed, const Ancestry& forest, int64_t heads, int64_t kv_heads,
                              double dropout) {
  AncestorCall call{.packed = packed.to(at::promote_types(packed.scalar_type(), at::kFloat)).contiguous(),
                    .forest = forest,
                    .starts = {},
                    .kept = {},
                    .heads = heads,
                    .kv_heads = kv_heads,
                    .dropout = dropout};
  if (dropout > 0) {
    call.starts = (forest.depths + 1).cumsum(0) - forest.depths - 1;
    call.kept = at::empty({call.pairs(), heads}, packed.options().dtype(at::kBool)).bernoulli_(1 - dropout);
  }
  const bool fits = [&] {
    const at::NoGradGuard no_grad;  // as inside the Function
    return call.loops_may_read();
  }();
  return (fits ? AncestorAttention::apply(call.packed, call) : call.plain()).to(packed.scalar_type());
}

// Each round doubles the stretch of the path that a sum covers.
at::Tensor path_means(const at::Tensor& values, const Ancestry& forest) {
  at::Tensor sums = values;
  at::Tensor beyond = forest.parents;
  for (at::Tensor open = at::where(beyond >= 0)[0]; open.numel() > 0; open = at::where(beyond >= 0)[0]) {
    const at::Tensor next = beyond.index_select(0, open);
    sums = sums.index_add(0, open, sums.index_select(0, next));
    beyond = beyond.index_copy(0, open, beyond.index_select(0, next));
  }
  return sums / (forest.depths + 1).unsqueeze(1);
}

}  // namespace tensordict::detail
