// ATen's fused attention, over short sequences. Long ones are work enough for its own kernel.

#include <tensordict/nn/lower/lower.h>
#include <tensordict/nn/simd/short_attention.h>

#include <cmath>

namespace tensordict::detail {
namespace {

HeadRows head_rows(const Operand& operand) {
  return operand ? HeadRows{nullptr, operand.strides[0], operand.strides[1], operand.strides[2]} : HeadRows();
}

bool is_contiguous_last(const Operand& operand) { return operand.sizes[3] == 1 || operand.strides[3] == 1; }

bool lower_attention(Planner& planner) {
  const auto named = [&](const char* name) { return static_cast<std::size_t>(*planner.find(name)); };
  const auto readable = [&](const Operand& given) {
    return !given || is_contiguous_last(given) ? given : contiguous(planner, given);
  };
  const bool is_backward = planner.name().ends_with("backward");
  const Operand query = planner.tensor(named("query")), key = planner.tensor(named("key"));
  const int64_t longest = std::max(query.sizes[2], key.sizes[2]), width = query.sizes[3];
  // Both directions must agree on this, as the kernel here leaves out the logarithms of the sums that ATen's keeps.
  const bool is_short = longest <= ShortAttention::kLongest && longest * width <= ShortAttention::kLargest;
  if (!planner.is_all_floats() || (!is_short && !planner.is_portable()) || key.sizes[0] != query.sizes[0] ||
      key.sizes[1] != query.sizes[1] || planner.number(named("dropout_p")) != 0) {
    return false;
  }
  Operand mask = planner.tensor(named("attn_mask"));
  if (mask) mask = readable(mask.expanded({query.sizes[0], query.sizes[1], query.sizes[2], key.sizes[2]}));
  // The queries, keys, values and mask; the output or its gradient; and the gradients of the first three.
  std::vector<Operand> all{readable(query), readable(key), readable(planner.tensor(named("value"))), mask};
  if (is_backward) all.push_back(readable(planner.tensor(0)));
  const std::size_t first_result = all.size();
  for (std::size_t i = 0; i < (is_backward ? 3U : 1U); ++i) {
    const Operand out = planner.result(i);
    all.push_back(is_contiguous_last(out) ? out : planner.scratch(at::kFloat, out.sizes));
  }

  const c10::IValue& scale = planner.literal(named("scale"));
  const ShortAttention shape{.heads = query.sizes[1],
                             .length = query.sizes[2],
                             .key_length = key.sizes[2],
                             .width = width,
                             .scale = static_cast<float>(scale.isNone() ? 1 / std::sqrt(width) : scale.toDouble()),
                             .causal = planner.literal(named("is_causal")).toBool()};
  PlanStep step{.name = step_name(is_backward ? "attention_back" : "attention", query.sizes),
                .rows = query.sizes[0],
                .flops = (is_backward ? 10 : 4) * static_cast<double>(query.numel() * shape.key_length),
                .least_rows = query.sizes[0]};
  std::array<HeadRows, 8> layouts;
  for (std::size_t i = 0; i < all.size(); ++i) {
    step.uses.push_back(by_rows(all[i], i >= first_result));
    layouts[i] = head_rows(all[i]);
  }
  step.run = [kernels = *short_attention_kernels(), shape, layouts, count = all.size(), is_backward](Addresses at,
                                                                                                     int64_t rows) {
    // A buffer of its own, since threads may share the step.
    thread_local std::vector<float> scratch;
    scratch.resize(std::max<std::size_t>(scratch.size(), kernels.scratch_size(shape) + 16));
    void* start = scratch.data();
    std::size_t room = scratch.size() * sizeof(float);
    auto* const work = static_cast<float*>(std::align(64, 1, start, room));
    std::array<HeadRows, 8> placed = layouts;
    for (std::size_t i = 0; i < count; ++i) placed[i].data = at[i];
    ShortAttention problem = shape;
    std::tie(problem.sequences, problem.queries, problem.keys, problem.values, problem.mask, problem.output) =
        std::tuple(rows, placed[0], placed[1], placed[2], placed[3], placed[4]);
    is_backward ? kernels.backward(problem, &placed[5], work) : kernels.forward(problem, work);
  };
  planner.add(std::move(step));
  if (!is_backward)
    planner.describe(Form::Attention{shape.scale, shape.causal, all[0], all[1], all[2], all[3], all[4]});
  for (std::size_t i = first_result; i < all.size(); ++i) copy(planner, all[i], planner.result(i - first_result));
  return true;
}

}  // namespace

void add_attention(Lowerings& table) {
  table["_scaled_dot_product_flash_attention_for_cpu"] = lower_attention;
  table["_scaled_dot_product_flash_attention_for_cpu_backward"] = lower_attention;
}

}  // namespace tensordict::detail
