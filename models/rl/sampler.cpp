#include <tensordict/core/support/message.h>
#include <tensordict/models/rl/sampler.h>

#include <ATen/Functions.h>

#include <cmath>
#include <limits>

at::Tensor tensordict::detail::masked(at::Tensor logits, const TensorDict& td, const Keys& masks) {
  for (const Key& mask : masks) logits = at::where(td.get(mask), logits, -INFINITY);
  return logits;
}

namespace tensordict::rl::internal {
namespace {

using detail::fail;

/// Of an entry that no policy has.
Key own_key(const char* name) { return {"collector", name}; }

Keys written_by(const ProbabilisticModule& module, const Sampler::Options& options) {
  Keys keys = module.out_keys();
  keys.erase(keys.begin() + (options.writes_log_prob ? 2 : 1), keys.end());
  keys.push_back(own_key("first"));
  if (module.options().family != Family::Categorical) keys.insert(keys.end(), {own_key("scale"), Key("raw_action")});
  return keys;
}

}  // namespace

Sampler::Sampler(const ProbabilisticModule& module, const std::vector<Column>& inputs, const Options& options)
    : TensorDictModule(module.in_keys(), written_by(module, options),
                       {own_key("noise"), own_key("legal"), own_key("is_taken"), own_key("taken")}),
      distribution_(module.options()),
      options_(options),
      tanh_(detail::acting_of(module, options.bounds)) {
  const Column* legal = options.actions != nullptr ? find_column(inputs, "legal") : nullptr;
  // Under a key of its own, since the policy may overwrite the environment's.
  if (legal != nullptr) legal_.emplace(own_key("legal"), legal->tensor);
}

void Sampler::connect(std::vector<Column>& inputs, const std::vector<Column>& outputs) {
  for (const char* name : {"first", "scale"}) {
    if (const Column* column = find_column(outputs, own_key(name))) checked_.push_back(*column);
  }
  if (options_.samples) noise_.emplace(own_key("noise"), at::empty_like(checked_[0].tensor));
  for (const std::optional<Column>& column : {noise_, legal_}) {
    if (column) inputs.push_back(*column);
  }
}

bool Sampler::connect_taken(std::vector<Column>& inputs) {
  if (taken_) return false;
  inputs.push_back(is_taken_.emplace(own_key("is_taken"), checked_[0].rows, Spec{.dtype = at::kBool}));
  inputs.push_back(taken_.emplace(own_key("taken"), checked_[0].rows, options_.actions->spec()));
  return true;
}

void Sampler::compute(TensorDict& td) {
  const at::Tensor first = td.get(in_keys()[0]);
  const at::Tensor noise = td.get(own_key("noise"), {});
  const auto or_taken = [&](const at::Tensor& pick) {
    const at::Tensor taken = td.get(own_key("taken"), {});
    if (!taken.defined()) return pick;
    const at::Tensor is_taken = td.get(own_key("is_taken"));
    return at::where(pick.dim() > 1 ? is_taken.unsqueeze(1) : is_taken, taken, pick);
  };
  const auto set_checked = [&](const char* name, const at::Tensor& values) {
    td.set(own_key(name), values.to(at::kFloat).contiguous());
  };

  if (distribution_.family == Family::Categorical) {
    if (options_.actions != nullptr && first.size(-1) != options_.actions->choices) {
      fail<ShapeError>("the policy picks among ", first.size(-1), " actions, but the environment has ",
                       options_.actions->choices);
    }
    Keys masks(in_keys().begin() + 1, in_keys().end());
    if (td.contains(own_key("legal"))) masks.push_back(own_key("legal"));
    const at::Tensor logits = detail::masked(first, td, masks);
    const Categorical choice(logits, {}, /*validate=*/false);
    const at::Tensor action = or_taken(noise.defined() ? choice.sample_from(-noise.log()) : choice.mode());
    td.set(out_keys()[0], action);
    if (options_.writes_log_prob) td.set(out_keys()[1], choice.log_prob(action));
    return set_checked("first", logits);
  }
  const at::Tensor scale = td.get(in_keys()[1]);
  const Normal normal(first, scale, /*validate=*/false);
  const at::Tensor raw = or_taken(noise.defined() ? normal.sample_from(noise) : normal.mode());
  // From the rounded sample, as an update will compute it.
  Distribution::Draw draw{raw, options_.writes_log_prob ? normal.log_prob(raw) : at::Tensor()};
  if (distribution_.family == Family::TanhNormal) {
    const TanhNormal squashed(first, scale, distribution_.low, distribution_.high, /*validate=*/false);
    draw = options_.writes_log_prob ? squashed.squash(draw) : Distribution::Draw{squashed.squash(raw), {}};
  }
  set_checked("first", normal.mode());
  set_checked("scale", scale.expand_as(raw));
  td.set("raw_action", raw).set(out_keys()[0], draw.value);
  if (options_.writes_log_prob) td.set(out_keys()[1], raw.dim() > 1 ? draw.log_prob.sum(-1) : draw.log_prob);
}

void Sampler::prepare(Random& random) const {
  if (is_taken_) std::ranges::fill(is_taken_->all<bool>(), false);
  if (!noise_) return;
  const bool is_uniform = distribution_.family == Family::Categorical;  // and then never 0 or 1
  for (float& x : noise_->all<float>()) {
    x = is_uniform ? (static_cast<float>(random.bits() >> 41U) + 0.5F) * 0x1p-23F : static_cast<float>(random.normal());
  }
}

void Sampler::take(int64_t i, const Column& actions) const {
  if (!taken_ || !is_taken_) return;
  is_taken_->all<bool>()[i] = true;
  std::ranges::copy(actions.row<std::byte>(i), taken_->row<std::byte>(i).begin());
  if (distribution_.family != Family::TanhNormal) return;
  constexpr double kEdge = 1 - std::numeric_limits<float>::epsilon();
  const std::span<float> row = taken_->row<float>(i);
  for (std::size_t k = 0; k < row.size(); ++k) {
    const double low = detail::at_or_only(tanh_.low, k);
    const double high = detail::at_or_only(tanh_.high, k);
    row[k] = static_cast<float>(std::atanh(std::clamp((2.0 * row[k] - high - low) / (high - low), -kEdge, kEdge)));
  }
}

void Sampler::check() const {
  const Column& first = checked_[0];
  for (int64_t i = 0; i < first.rows; ++i) {
    const std::span<const float> row = first.row<float>(i);
    if (checked_.size() == 1) {
      const auto broken = std::ranges::find_if(row, [](float x) { return std::isnan(x) || x == INFINITY; });
      if (broken != row.end()) fail<Error>("instance ", i, ": the policy gave a logit of ", *broken);
      if (std::ranges::any_of(row, [](float x) { return x > -INFINITY; })) continue;
      fail<Error>("instance ", i, ": no choice is allowed and has a logit above -inf");
    }
    for (std::size_t k = 0; k < row.size(); ++k) {
      const float scale = checked_[1].row<float>(i)[k];
      if (std::isfinite(row[k] * 0 + scale) && (options_.writes_log_prob ? scale > 0 : scale >= 0)) continue;
      fail<Error>("instance ", i, ": the policy gave a loc of ", row[k], " and a scale of ", scale);
    }
  }
}

}  // namespace tensordict::rl::internal
