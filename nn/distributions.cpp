#include <tensordict/core/support/dtype.h>
#include <tensordict/core/support/message.h>
#include <tensordict/nn/distributions.h>

#include <ATen/ATen.h>
#include <ATen/ExpandUtils.h>

#include <cmath>
#include <limits>
#include <numbers>

namespace tensordict {
namespace {

using detail::fail;
using Generator = std::optional<at::Generator>;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kHalfLogTwoPi = 0.91893853320467274178;

/// Half precision is too coarse for log-probabilities.
at::Tensor widen(const char* what, const at::Tensor& tensor) {
  if (!tensor.is_floating_point()) {
    fail<TypeError>(what, " must be floating-point, not ", detail::dtype_name(tensor.scalar_type()));
  }
  return tensor.scalar_type() == at::kDouble ? tensor : tensor.to(at::kFloat);
}

at::DimVector broadcast(const char* what, at::IntArrayRef a, at::IntArrayRef b) {
  if (!at::are_expandable(a, b)) fail<ShapeError>(what, ": shapes ", a, " and ", b, " do not broadcast");
  return at::infer_size_dimvector(a, b);
}

}  // namespace

at::Tensor Distribution::sample(const Generator& generator) const {
  const at::NoGradGuard no_grad;
  return draw(Pick::Sample, generator).value;
}

at::Tensor Distribution::rsample(const Generator& /*generator*/) const {
  fail<TypeError>("rsample: this distribution cannot be reparameterised; use sample");
}

at::Tensor Distribution::entropy() const {
  fail<TypeError>("entropy: this distribution has no closed form; average -log_prob over samples");
}

Categorical::Categorical(const at::Tensor& logits, const at::Tensor& mask)
    : logits_(widen("Categorical: logits", logits)) {
  if (logits.dim() == 0 || logits.size(-1) == 0) {
    fail<ShapeError>("Categorical: logits of shape ", logits.sizes(), " have no choices in their last dimension");
  }
  if (mask.defined()) {
    if (mask.scalar_type() != at::kBool) {
      fail<TypeError>("Categorical: the mask must be bool, not ", detail::dtype_name(mask.scalar_type()));
    }
    if (!at::is_expandable_to(mask.sizes(), logits.sizes())) {
      fail<ShapeError>("Categorical: a mask of shape ", mask.sizes(), " does not fit logits of shape ", logits.sizes());
    }
    if (!mask.any(-1).all().item<bool>()) fail<Error>("Categorical: a row of the mask allows no choice");
    logits_ = at::where(mask, logits_, -kInfinity);
  }
  logits_ = logits_.log_softmax(-1);
}

at::Tensor Categorical::mode() const { return logits_.argmax(-1); }

at::Tensor Categorical::log_prob(const at::Tensor& value) const {
  if (!at::isIntegralType(value.scalar_type(), /*includeBool=*/true)) {
    fail<TypeError>("Categorical: log_prob takes integers, not ", detail::dtype_name(value.scalar_type()));
  }
  at::DimVector shape = broadcast("Categorical: log_prob", value.sizes(), logits_.sizes().slice(0, logits_.dim() - 1));
  const at::Tensor index = value.to(at::kLong).expand(shape).unsqueeze(-1);
  shape.push_back(logits_.size(-1));
  if (((index < 0) | (index >= shape.back())).any().item<bool>()) {
    fail<IndexError>("Categorical: log_prob takes values from 0 to ", shape.back() - 1);
  }
  return logits_.expand(shape).gather(-1, index).squeeze(-1);
}

at::Tensor Categorical::entropy() const { return -(probs() * logits_.masked_fill(logits_.isneginf(), 0)).sum(-1); }

Distribution::Draw Categorical::draw(Pick pick, const Generator& generator) const {
  at::Tensor value;
  if (pick == Pick::Mode) {
    value = mode();
  } else {
    // The Gumbel trick. Noise that is kept finite cannot lift a masked choice from minus infinity.
    const at::Tensor waits = at::empty(logits_.sizes(), logits_.options()).exponential_(1, generator);
    value = (logits_.detach() - waits.clamp_min_(std::numeric_limits<float>::min()).log_()).argmax(-1);
  }
  return {value, logits_.gather(-1, value.unsqueeze(-1)).squeeze(-1)};
}

Normal::Normal(const at::Tensor& loc, const at::Tensor& scale) {
  const at::DimVector shape = broadcast("Normal", loc.sizes(), scale.sizes());
  loc_ = widen("Normal: loc", loc).expand(shape);
  scale_ = widen("Normal: scale", scale).expand(shape);
  if ((scale < 0).any().item<bool>()) fail<Error>("Normal: a scale is negative; pass it through softplus or exp");
}

at::Tensor Normal::rsample(const Generator& generator) const {
  return loc_ + scale_ * at::randn(loc_.sizes(), generator, loc_.options());
}

at::Tensor Normal::log_prob(const at::Tensor& value) const {
  broadcast("Normal: log_prob", value.sizes(), loc_.sizes());
  return -0.5 * ((value - loc_) / scale_).square() - scale_.log() - kHalfLogTwoPi;
}

at::Tensor Normal::entropy() const { return scale_.log() + (0.5 + kHalfLogTwoPi); }

Distribution::Draw Normal::draw(Pick pick, const Generator& generator) const {
  at::Tensor value = pick == Pick::Mode ? loc_ : rsample(generator);
  if (pick == Pick::Sample) value = value.detach();
  return {value, log_prob(value)};
}

TanhNormal::TanhNormal(const at::Tensor& loc, const at::Tensor& scale, double low, double high)
    : base_(loc, scale), low_(low), high_(high) {
  if (!std::isfinite(high - low) || low >= high) {
    fail<Error>("TanhNormal: the bounds must be finite, with low below high, not ", low, " and ", high);
  }
}

at::Tensor TanhNormal::squash(const at::Tensor& raw) const {
  return (raw.tanh() * ((high_ - low_) / 2) + ((high_ + low_) / 2)).clamp(low_, high_);
}

/// log(1 - tanh(x)^2) = 2 (log 2 - x - softplus(-2x)), which does not cancel for large x.
at::Tensor TanhNormal::log_slope(const at::Tensor& raw) const {
  return 2 * (std::numbers::ln2 - raw - at::softplus(-2 * raw)) + std::log((high_ - low_) / 2);
}

at::Tensor TanhNormal::rsample(const Generator& generator) const { return squash(base_.rsample(generator)); }

at::Tensor TanhNormal::mode() const { return squash(base_.mode()); }

at::Tensor TanhNormal::log_prob(const at::Tensor& value) const {
  const at::Tensor unit = (widen("TanhNormal: a value", value) - ((high_ + low_) / 2)) / ((high_ - low_) / 2);
  const double edge = 1 - (unit.scalar_type() == at::kDouble ? std::numeric_limits<double>::epsilon()
                                                             : std::numeric_limits<float>::epsilon());
  const at::Tensor raw = unit.clamp(-edge, edge).atanh();
  return base_.log_prob(raw) - log_slope(raw);
}

Distribution::Draw TanhNormal::draw(Pick pick, const Generator& generator) const {
  const Draw raw = base_.draw(pick, generator);
  return {squash(raw.value), raw.log_prob - log_slope(raw.value)};
}

}  // namespace tensordict
