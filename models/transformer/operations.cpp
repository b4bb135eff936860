#include <tensordict/models/transformer/operations.h>
#include <tensordict/nn/kernels/operands.h>
#include <tensordict/nn/simd/dense.h>

#include <numbers>

namespace tensordict::detail {

at::Tensor rms_normalize(const at::Tensor& x, const at::Tensor& weight, double eps) {
  const int64_t width = weight.defined() ? weight.size(0) : x.size(-1);
  // ATen takes several passes, whose dispatch would count in the time of decoding a token.
  if (dense_kernels() == nullptr || !kernel_may_read(x, at::kFloat) || x.size(-1) != width || x.numel() == 0 ||
      (weight.defined() && !kernel_may_read(weight, at::kFloat))) {
    return at::rms_norm(x, {width}, weight.defined() ? std::optional(weight) : std::nullopt, eps);
  }
  at::Tensor result = at::empty_like(x);
  dense_kernels()->normalize({.width = width,
                              .weight = weight.defined() ? weight.const_data_ptr<float>() : nullptr,
                              .eps = static_cast<float>(eps),
                              .centre = false},
                             x.const_data_ptr<float>(), result.mutable_data_ptr<float>(), x.numel() / width);
  return result;
}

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

Rotation rotation_for(const at::Tensor& heads, int64_t start, const TransformerOptions& options) {
  // Pretrained models have learnt float32's rounding of the angles, so that is the precision for all but float64.
  const at::TensorOptions exact = heads.options().dtype(at::promote_types(heads.scalar_type(), at::kFloat));
  const int64_t width = heads.size(-1);
  at::Tensor rates = at::pow(options.rotary_base, at::arange(0, width, 2, exact) / width).reciprocal();
  if (options.rotary_long_wave > 0) {
    const double slow = 2 * std::numbers::pi / options.rotary_long_wave;
    const double fast = 2 * std::numbers::pi / options.rotary_short_wave;
    const at::Tensor kept = ((rates - slow) / (fast - slow)).clamp(0, 1);
    rates = rates * (kept + (1 - kept) / options.rotary_stretch);
  } else if (options.rotary_stretch != 1) {
    rates = rates / options.rotary_stretch;
  }
  const at::Tensor angles = at::outer(at::arange(start, start + heads.size(-3), exact), rates).unsqueeze(1);
  return {angles.cos().to(heads.scalar_type()), angles.sin().to(heads.scalar_type())};
}

at::Tensor rotate(const at::Tensor& heads, const Rotation& rotation) {
  const std::vector<at::Tensor> halves = heads.chunk(2, -1);
  return at::cat({at::addcmul(halves[0] * rotation.cos, halves[1], rotation.sin, -1),
                  at::addcmul(halves[1] * rotation.cos, halves[0], rotation.sin)},
                 -1);
}

at::Tensor share_heads(const at::Tensor& groups, int64_t heads) {
  if (groups.size(-2) == heads) return groups;
  at::DimVector sizes(groups.sizes());
  sizes.insert(sizes.end() - 1, heads / groups.size(-2));
  return groups.unsqueeze(-2).expand(sizes).flatten(-3, -2);
}

}  // namespace tensordict::detail
