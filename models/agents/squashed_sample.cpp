#include <tensordict/core/support/message.h>
#include <tensordict/models/agents/likelihoods.h>
#include <tensordict/models/agents/squashed_sample.h>
#include <tensordict/models/modules/heads.h>
#include <tensordict/models/support/raw.h>

#include <cmath>

namespace tensordict::detail {

SquashedSample::SquashedSample(const PolicyLayout& policy, int64_t rows)
    : action(at::empty({rows, policy.width()}, at::kFloat)),
      log_prob(rows),
      low_(policy.width(), -1),
      high_(policy.width(), 1),
      noise_(at::empty_like(action)),
      unit_(action.numel()) {
  if (policy.sampler() == nullptr) return;
  const ProbabilisticOptions& options = policy.sampler()->options();
  const auto* bounds = policy.tail().size() == 1 ? dynamic_cast<const ActionBounds*>(policy.tail()[0].get()) : nullptr;
  if (options.family != Family::TanhNormal || (!policy.tail().empty() && bounds == nullptr)) {
    fail<ConfigError>("SAC needs the action to be the sample of a tanh_normal, as it is");
  }
}

void SquashedSample::use_units(const PolicyLayout* policy) {
  low_ = policy != nullptr ? policy->low() : std::vector(low_.size(), -1.F);
  high_ = policy != nullptr ? policy->high() : std::vector(low_.size(), 1.F);
}

void SquashedSample::draw(const Network& actor) {
  const std::span<const float> loc = actor.output(0);
  const std::span<const float> scale = actor.output(1);
  const std::span<const float> noise = floats_in(noise_.normal_());
  const std::span<float> actions = floats_in(action);
  for (std::size_t i = 0, at = 0; i < log_prob.size(); ++i) {
    log_prob[i] = 0;
    for (std::size_t k = 0; k < low_.size(); ++k, ++at) {
      const float raw = loc[at] + scale[at] * noise[at];
      // With this, neither the tanh nor its slope, 4 e / (1 + e)^2, cancels far from 0.
      const float e = std::exp(-2 * std::abs(raw));
      unit_[at] = std::copysign((1 - e) / (1 + e), raw);
      actions[at] = (high_[k] + low_[k] + unit_[at] * (high_[k] - low_[k])) / 2;
      log_prob[i] -=
          noise[at] * noise[at] / 2 + kHalfLogTwoPi + std::log(scale[at] * 4 / ((1 + e) * (1 + e))) - 2 * std::abs(raw);
    }
  }
}

void SquashedSample::differentiate(Network& actor, std::span<const float> by_action, float by_log_prob) const {
  const std::span<const float> scale = actor.output(1);
  const std::span<const float> noise = floats_in(noise_);
  const std::span<float> by_loc = actor.gradient(0);
  const std::span<float> by_scale = actor.gradient(1);
  for (std::size_t at = 0; at < unit_.size();) {
    for (std::size_t k = 0; k < low_.size(); ++k, ++at) {
      const float slope = (1 - unit_[at] * unit_[at]) * (high_[k] - low_[k]) / 2;
      by_loc[at] = by_action[at] * slope + by_log_prob * 2 * unit_[at];
      by_scale[at] = by_loc[at] * noise[at] - by_log_prob / scale[at];
    }
  }
}

}  // namespace tensordict::detail
