#include <tensordict/models/modules/transformer/operations.h>

#include <numbers>

namespace tensordict::detail {

at::Tensor activate(const at::Tensor& x, TransformerOptions::Activation activation) {
  using enum TransformerOptions::Activation;
  if (activation == Relu) return at::relu(x);
  if (activation == SquaredRelu) return at::relu(x).square();
  if (activation == Silu) return at::silu(x);
  return at::gelu(x, activation == GeluTanh ? "tanh" : "none");
}

at::Tensor apply_gate(const at::Tensor& gate, const at::Tensor& x, TransformerOptions::Activation activation) {
  return activate(gate, activation) * x;
}

Rotation rotation_for(const at::Tensor& packed, int64_t head_width, int64_t start, int64_t count,
                      const TransformerOptions& options) {
  // Pretrained models have learnt float32's rounding of the angles, so that is the precision for all but float64.
  const at::TensorOptions exact = packed.options().dtype(at::promote_types(packed.scalar_type(), at::kFloat));
  at::Tensor rates = at::pow(options.rotary_base, at::arange(0, head_width, 2, exact) / head_width).reciprocal();
  if (options.rotary_long_wave > 0) {
    const double slow = 2 * std::numbers::pi / options.rotary_long_wave;
    const double fast = 2 * std::numbers::pi / options.rotary_short_wave;
    const at::Tensor kept = ((rates - slow) / (fast - slow)).clamp(0, 1);
    rates = rates * (kept + (1 - kept) / options.rotary_stretch);
  } else if (options.rotary_stretch != 1) {
    rates = rates / options.rotary_stretch;
  }
  const at::Tensor angles = at::outer(at::arange(start, start + count, exact), rates).unsqueeze(1);
  return {angles.cos().to(packed.scalar_type()), angles.sin().to(packed.scalar_type())};
}

at::Tensor share_heads(const at::Tensor& groups, int64_t heads) {
  if (groups.size(-2) == heads) return groups;
  at::DimVector sizes(groups.sizes());
  sizes.insert(sizes.end() - 1, heads / groups.size(-2));
  return groups.unsqueeze(-2).expand(sizes).flatten(-3, -2);
}

}  // namespace tensordict::detail
