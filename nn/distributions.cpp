#include <tensordict/core/support/dtype.h>
#include <tensordict/core/support/message.h>
#include <tensordict/nn/distributions.h>
#include <tensordict/nn/support/scopes.h>
#include <tensordict/nn/support/value_check.h>

#include <ATen/ATen.h>
#include <ATen/ExpandUtils.h>
#include <c10/util/FunctionRef.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <typeinfo>

namespace tensordict {
namespace {

using detail::breaks_rule;
using detail::describe_first;
using detail::fail;
using detail::LenientDistributions;
using Generator = std::optional<at::Generator>;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kHalfLogTwoPi = 0.91893853320467274178;

/// Half precision is too coarse for log-probabilities.
at::Tensor widen(const char* family, const char* what, const at::Tensor& tensor) {
  if (!tensor.is_floating_point()) {
    fail<TypeError>(family, ": ", what, " must be floating-point, not ", detail::dtype_name(tensor.scalar_type()));
  }
  return tensor.scalar_type() == at::kDouble ? tensor : tensor.to(at::kFloat);
}

at::DimVector broadcast(const char* what, at::IntArrayRef a, at::IntArrayRef b) {
  if (!at::are_expandable(a, b)) fail<ShapeError>(what, ": shapes ", a, " and ", b, " do not broadcast");
  return at::infer_size_dimvector(a, b);
}

// Rules for `breaks_rule`, which NaN never meets.
constexpr auto kIsFinite = [](const auto& x) { return (x > -kInfinity) & (x < kInfinity); };
constexpr auto kIsScale = [](const auto& x) { return (x >= 0) & (x < kInfinity); };
constexpr auto kIsPositive = [](const auto& x) { return x > 0; };
constexpr auto kIsBelowInfinity = [](const auto& x) { return x < kInfinity; };

/// Finds out why `logits`, which are minus infinity where they are masked, have no softmax.
void refuse_logits(const at::Tensor& logits, const at::Tensor& mask) {
  const auto refuse_row = [](const at::Tensor& rows, const char* cause) {
    if (!rows.any().item<bool>()) return;
    fail<Error>("Categorical: ", cause, ", at ", at::IntArrayRef(detail::first_true(rows)));
  };
  if (mask.defined()) refuse_row(~mask.expand(logits.sizes()).any(-1), "a row of the mask allows no choice");
  if (LenientDistributions::active()) return;
  refuse_row(logits.isneginf().all(-1), "every allowed choice of a row has a logit of -inf");
  fail<Error>("Categorical: the logit of an allowed choice must be finite or -inf, but is ",
              describe_first(logits, ~kIsBelowInfinity(logits)));
}

void check_loc_and_scale(const char* family, const at::Tensor& loc, const at::Tensor& scale) {
  if (breaks_rule(scale, kIsScale, "a normal distribution's scale is negative, NaN or infinite")) {
    if (const at::Tensor negative = scale < 0; negative.any().item<bool>()) {
      fail<Error>(family, ": a scale is negative, ", describe_first(scale, negative),
                  "; pass it through softplus or exp");
    }
    if (LenientDistributions::active()) return;
    fail<Error>(family, ": a scale must be finite, but is ", describe_first(scale, ~kIsScale(scale)));
  }
  if (breaks_rule(loc, kIsFinite, "a normal distribution's loc is NaN or infinite") &&
      !LenientDistributions::active()) {
    fail<Error>(family, ": a loc must be finite, but is ", describe_first(loc, ~kIsFinite(loc)));
  }
}

/// The logarithm of a normal density, so many scales from its loc.
at::Tensor density_at(const at::Tensor& distance, const at::Tensor& scale) {
  return at::rsub(scale.log(), -kHalfLogTwoPi).sub(distance.square(), 0.5);
}

std::vector<at::Tensor> split_last(const at::Tensor& whole, at::IntArrayRef widths) {
  return widths.size() == 1 ? std::vector{whole} : whole.split_with_sizes(widths, -1);
}

/// What `of` gives for each number below `count`, end to end.
at::Tensor join_last(std::size_t count, c10::function_ref<at::Tensor(std::size_t)> of) {
  std::vector<at::Tensor> pieces(count);
  for (std::size_t k = 0; k < count; ++k) pieces[k] = of(k);
  return count == 1 ? pieces[0] : at::cat(pieces, -1);
}

}  // namespace

at::Tensor Distribution::sample(const Generator& generator) const {
  const at::NoGradGuard no_grad;
  // These can be sampled where they have no log-probability to draw.
  if (typeid(*this) == typeid(Normal) || typeid(*this) == typeid(TanhNormal)) return rsample(generator);
  return draw(Pick::Sample, generator).value;
}

at::Tensor Distribution::rsample(const Generator& /*generator*/) const {
  fail<TypeError>("rsample: this distribution cannot be reparameterised; use sample");
}

at::Tensor Distribution::entropy() const {
  fail<TypeError>("entropy: this distribution has no closed form; average -log_prob over samples");
}

Categorical::Categorical(const at::Tensor& logits, const at::Tensor& mask, bool validate)
    : given_(widen("Categorical", "logits", logits)), validates_(validate) {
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
    given_ = at::where(mask, given_, -kInfinity);
  }
  // Every fault of the logits or the mask leaves a NaN here, so one check finds them all.
  logits_ = given_.log_softmax(-1);
  if (validate &&
      breaks_rule(logits_, kIsBelowInfinity, "Categorical: a logit is NaN or +inf, or a row allows no choice")) {
    refuse_logits(given_, mask);
  }
}

at::Tensor Categorical::mode() const { return given_.argmax(-1); }

at::Tensor Categorical::log_prob(const at::Tensor& value) const {
  if (!at::isIntegralType(value.scalar_type(), /*includeBool=*/true)) {
    fail<TypeError>("Categorical: log_prob takes integers, not ", detail::dtype_name(value.scalar_type()));
  }
  at::DimVector shape = broadcast("Categorical: log_prob", value.sizes(), logits_.sizes().slice(0, logits_.dim() - 1));
  const at::Tensor index = value.to(at::kLong).expand(shape).unsqueeze(-1);
  shape.push_back(logits_.size(-1));
  const auto is_choice = [&](const auto& x) { return (x >= 0) & (x < shape.back()); };
  if (validates_ && breaks_rule(index, is_choice, "Categorical: log_prob was given a value that is no choice")) {
    fail<IndexError>("Categorical: log_prob takes values from 0 to ", shape.back() - 1, ", not ",
                     describe_first(index.squeeze(-1), ~is_choice(index.squeeze(-1))));
  }
  return logits_.expand(shape).gather(-1, index).squeeze(-1);
}

at::Tensor Categorical::entropy() const {
  constexpr double kImpossible = -1000;  // whose probability is 0, and whose product with that is too
  return -(probs() * logits_.clamp_min(kImpossible)).sum(-1);
}

// The Gumbel trick. Noise that is kept finite cannot lift a masked choice from minus infinity, and is not rounded away
// beside logits whose greatest is 0.
at::Tensor Categorical::sample_from(const at::Tensor& noise) const {
  const at::Tensor logits = given_.detach();
  return (logits - logits.amax(-1, /*keepdim=*/true) - noise.clamp_min(std::numeric_limits<float>::min()).log())
      .argmax(-1);
}

Distribution::Draw Categorical::draw(Pick pick, const Generator& generator) const {
  const at::Tensor value = pick == Pick::Mode
                               ? mode()
                               : sample_from(at::empty(logits_.sizes(), logits_.options()).exponential_(1, generator));
  return {value, logits_.gather(-1, value.unsqueeze(-1)).squeeze(-1)};
}

MultiCategorical::MultiCategorical(const at::Tensor& logits, at::IntArrayRef sizes, const at::Tensor& mask,
                                   bool validate)
    : shape_(logits.sizes()) {
  const auto is_size = [&](int64_t size) { return size >= 1 && size <= shape_.back(); };
  if (shape_.empty() || sizes.empty() || !std::ranges::all_of(sizes, is_size) ||
      std::reduce(sizes.begin(), sizes.end()) != shape_.back()) {
    fail<ShapeError>("MultiCategorical: the sizes ", sizes,
                     " must be positive, and add up to the last dimension of the logits, ", logits.sizes());
  }
  if (mask.defined() && !at::is_expandable_to(mask.sizes(), shape_)) {
    fail<ShapeError>("MultiCategorical: a mask of shape ", mask.sizes(), " does not fit logits of shape ",
                     logits.sizes());
  }
  for (std::size_t k = 0; k < sizes.size(); ++k) {
    if (k == 0 || sizes[k] != sizes[k - 1]) {
      counts_.push_back(0);
      widths_.push_back(0);
    }
    ++counts_.back();
    widths_.back() += sizes[k];
  }
  const std::vector<at::Tensor> each = by_runs(logits);
  const auto masks = mask.defined() ? by_runs(mask.expand(shape_)) : std::vector<at::Tensor>(each.size());
  runs_.reserve(each.size());
  for (std::size_t k = 0; k < each.size(); ++k) runs_.emplace_back(each[k], masks[k], validate);
}

/// From the logits' shape to [..., choices, size] for each run.
std::vector<at::Tensor> MultiCategorical::by_runs(const at::Tensor& flat) const {
  std::vector<at::Tensor> each = split_last(flat, widths_);
  for (std::size_t k = 0; k < each.size(); ++k) each[k] = each[k].unflatten(-1, {counts_[k], widths_[k] / counts_[k]});
  return each;
}

at::Tensor MultiCategorical::sample_from(const at::Tensor& noise) const {
  const std::vector<at::Tensor> each = by_runs(noise);
  return join_last(runs_.size(), [&](std::size_t k) { return runs_[k].sample_from(each[k]); });
}

at::Tensor MultiCategorical::mode() const {
  return join_last(runs_.size(), [&](std::size_t k) { return runs_[k].mode(); });
}

at::Tensor MultiCategorical::log_prob(const at::Tensor& value) const {
  if (const int64_t count = std::reduce(counts_.begin(), counts_.end()); value.dim() == 0 || value.size(-1) != count) {
    fail<ShapeError>("MultiCategorical: log_prob takes values of shape [..., ", count, "], not ", value.sizes());
  }
  const std::vector<at::Tensor> each = split_last(value, counts_);
  return join_last(runs_.size(), [&](std::size_t k) { return runs_[k].log_prob(each[k]); }).sum(-1);
}

at::Tensor MultiCategorical::entropy() const {
  return join_last(runs_.size(), [&](std::size_t k) { return runs_[k].entropy(); }).sum(-1);
}

Distribution::Draw MultiCategorical::draw(Pick pick, const Generator& generator) const {
  const at::Tensor value = pick == Pick::Mode
                               ? mode()
                               : sample_from(at::empty(shape_, runs_[0].logits().options()).exponential_(1, generator));
  return {value, log_prob(value)};
}

Normal::Normal(const at::Tensor& loc, const at::Tensor& scale, bool validate)
    : Normal("Normal", loc, scale, validate) {}

Normal::Normal(const char* family, const at::Tensor& loc, const at::Tensor& scale, bool validate)
    : family_(family), loc_(widen(family, "loc", loc)), scale_(widen(family, "scale", scale)), validates_(validate) {
  const at::DimVector shape = broadcast(family, loc.sizes(), scale.sizes());
  if (validate) check_loc_and_scale(family, loc_, scale_);
  loc_ = loc_.expand(shape);
  scale_ = scale_.expand(shape);
}

void Normal::check_has_density() const {
  if (validates_ &&
      breaks_rule(scale_, kIsPositive, "a normal distribution of scale 0 has no log-probability or entropy") &&
      !LenientDistributions::active()) {
    fail<Error>(family_, ": a log-probability or an entropy needs a positive scale, but one is ",
                describe_first(scale_, ~kIsPositive(scale_)), "; add a small minimum to it");
  }
}

at::Tensor Normal::rsample(const Generator& generator) const {
  return sample_from(at::randn(loc_.sizes(), generator, loc_.options()));
}

Distribution::Draw Normal::draw_from(const at::Tensor& noise) const {
  check_has_density();
  return {sample_from(noise), density_at(noise, scale_)};
}

at::Tensor Normal::log_prob(const at::Tensor& value) const {
  broadcast("Normal: log_prob", value.sizes(), loc_.sizes());
  check_has_density();
  return density_at((value - loc_) / scale_, scale_);
}

at::Tensor Normal::entropy() const {
  check_has_density();
  return scale_.log() + (0.5 + kHalfLogTwoPi);
}

Distribution::Draw Normal::draw(Pick pick, const Generator& generator) const {
  at::Tensor value = pick == Pick::Mode ? loc_ : rsample(generator);
  if (pick == Pick::Sample) value = value.detach();
  return {value, log_prob(value)};
}

TanhNormal::TanhNormal(const at::Tensor& loc, const at::Tensor& scale, double low, double high, bool validate)
    : base_("TanhNormal", loc, scale, validate), low_(low), high_(high) {
  if (!std::isfinite(high - low) || low >= high) {
    fail<Error>("TanhNormal: the bounds must be finite, with low below high, not ", low, " and ", high);
  }
  const at::ScalarType dtype = base_.mode().scalar_type();
  const auto held = [&](double x) { return dtype == at::kDouble ? x : static_cast<double>(static_cast<float>(x)); };
  if (!std::isfinite(held(low) + held(high)) || held(low) == held(high)) {
    fail<Error>("TanhNormal: the bounds ", low, " and ", high, " are too large or too close for ",
                detail::dtype_name(dtype));
  }
}

at::Tensor TanhNormal::squash(const at::Tensor& raw) const {
  if (low_ == -1 && high_ == 1) return raw.tanh();
  return (raw.tanh() * ((high_ - low_) / 2) + ((high_ + low_) / 2)).clamp(low_, high_);
}

/// log(1 - tanh(x)^2) = 2 (log 2 - x - softplus(-2x)), which does not cancel for large x.
at::Tensor TanhNormal::log_slope(const at::Tensor& raw) const {
  return (raw + at::softplus(raw * -2)) * -2 + std::log(2 * (high_ - low_));
}

at::Tensor TanhNormal::rsample(const Generator& generator) const { return squash(base_.rsample(generator)); }

at::Tensor TanhNormal::mode() const { return squash(base_.mode()); }

at::Tensor TanhNormal::log_prob(const at::Tensor& value) const {
  const at::Tensor unit = (widen("TanhNormal", "a value", value) - ((high_ + low_) / 2)) / ((high_ - low_) / 2);
  const double edge = 1 - (unit.scalar_type() == at::kDouble ? std::numeric_limits<double>::epsilon()
                                                             : std::numeric_limits<float>::epsilon());
  const at::Tensor raw = unit.clamp(-edge, edge).atanh();
  return base_.log_prob(raw) - log_slope(raw);
}

Distribution::Draw TanhNormal::draw(Pick pick, const Generator& generator) const {
  return squash(base_.draw(pick, generator));
}

}  // namespace tensordict
