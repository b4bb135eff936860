#include <tensordict/core/support/message.h>
#include <tensordict/models/config/pipeline/steps.h>
#include <tensordict/models/modules/heads.h>
#include <tensordict/models/rl/sampler.h>

#include <cmath>
#include <limits>
#include <numbers>

namespace tensordict::rl::internal {
namespace {

using detail::fail;

/// The vector that each instance has at `key`. With `like`, it has that one's length, or a length of 1.
Column parameter(const Visible& visible, const Key& key, at::ScalarType dtype, const Column* like = nullptr) {
  const auto found = visible.find(key);
  if (found == visible.end()) fail<KeyError>("the policy samples from ", detail::quote_key(key), ", which is missing");
  const Spec spec = found->second.spec();
  const bool is_vector = spec.dtype == dtype && spec.shape.size() == 1 && spec.shape[0] > 0;
  if (!is_vector || (like != nullptr && spec.shape[0] != 1 && spec.shape != like->spec().shape)) {
    fail<ShapeError>("the policy samples from ", detail::quote_key(key), " of shape ", detail::describe(spec),
                     ", expected a vector of ", dtype == at::kBool ? "bool" : "float32",
                     like != nullptr ? " as long as " + detail::quote_key(like->key) : "");
  }
  return found->second;
}

float stretched(float unit, float low, float high) {
  return std::clamp(unit * ((high - low) / 2) + (high + low) / 2, low, high);
}

/// A vector of length 1 stands for every place.
template <class T>
T at_or_only(std::span<T> values, std::size_t k) {
  return values[values.size() == 1 ? 0 : k];
}

}  // namespace

Sampler::Sampler(const ProbabilisticModule& module, bool explore, int64_t count, Visible& visible)
    : options_(module.options()),
      samples_(options_.interaction == Interaction::Auto ? explore : options_.interaction == Interaction::Sample),
      count_(count),
      first_(parameter(visible, module.in_keys()[0], at::kFloat)),
      action_(module.out_keys()[0], count,
              options_.family == Family::Categorical ? Spec{.dtype = at::kLong} : first_.spec()),
      raw_("raw_action", count, first_.spec()) {
  const bool discrete = options_.family == Family::Categorical;
  if (module.in_keys().size() > 1) {
    second_ = parameter(visible, module.in_keys()[1], discrete ? at::kBool : at::kFloat, &first_);
  }
  if (!discrete) visible.insert_or_assign(raw_.key, raw_);
  visible.insert_or_assign(action_.key, action_);
  if (module.out_keys().size() > 1) {
    visible.insert_or_assign(module.out_keys()[1], log_prob_.emplace(module.out_keys()[1], count, Spec{}));
  }
}

void Sampler::choose_among(int64_t choices, const std::optional<Column>& legal) {
  if (first_.tensor.size(1) != choices) {
    fail<ShapeError>("the policy picks among ", first_.tensor.size(1), " actions, but the environment has ", choices);
  }
  legal_ = legal;
}

bool Sampler::take_over(const TensorDictModule& step) {
  const auto* bounds = dynamic_cast<const detail::ActionBounds*>(&step);
  if (bounds == nullptr || step.in_keys()[0] != action_.key || options_.family == Family::Categorical) return false;
  const int64_t width = first_.tensor.size(1);
  for (int64_t k = 0; k < width; ++k) {
    low_.push_back(bounds->low().expand(width)[k].item<float>());
    high_.push_back(bounds->high().expand(width)[k].item<float>());
  }
  stretches_ = bounds->stretches();
  return true;
}

void Sampler::run(Random& random) const {
  for (int64_t i = 0; i < count_; ++i) pick(i, &random);
}

void Sampler::pick(int64_t i, Random* random) const {
  const double log_prob = options_.family == Family::Categorical ? pick_choice(i, random) : pick_vector(i, random);
  if (log_prob_) log_prob_->all<float>()[i] = static_cast<float>(log_prob);
}

double Sampler::pick_choice(int64_t i, Random* random) const {
  const std::span<const float> logits = first_.row<float>(i);
  const auto is_allowed = [&](std::size_t k) {
    return (!second_ || at_or_only(second_->row<bool>(i), k)) && (!legal_ || legal_->row<bool>(i)[k]);
  };
  float highest = -INFINITY;
  std::size_t pick = 0;
  for (std::size_t k = 0; k < logits.size(); ++k) {
    if (!is_allowed(k)) continue;
    if (std::isnan(logits[k]) || logits[k] == INFINITY) {
      fail<Error>("instance ", i, ": the policy gave a logit of ", logits[k]);
    }
    if (logits[k] <= highest) continue;
    highest = logits[k];
    pick = k;
  }
  if (highest == -INFINITY) fail<Error>("instance ", i, ": no choice is allowed and has a logit above -inf");

  const std::span<float> weights = raw_.row<float>(i);
  double total = 0;
  for (std::size_t k = 0; k < logits.size(); ++k) {
    weights[k] = is_allowed(k) ? std::exp(logits[k] - highest) : 0;
    total += weights[k];
  }
  if (random == nullptr) {
    pick = static_cast<std::size_t>(action_.all<int64_t>()[i]);
    if (!is_allowed(pick)) return -INFINITY;
  } else if (samples_) {
    double left = random->uniform(0, total);
    for (std::size_t k = 0; k < weights.size() && left >= 0; ++k) {
      if (weights[k] > 0) pick = k;
      left -= weights[k];
    }
  }
  action_.all<int64_t>()[i] = static_cast<int64_t>(pick);
  return logits[pick] - highest - std::log(total);
}

float Sampler::raw_behind(float action, std::size_t k) const {
  const auto unit = [](float x, double low, double high) {
    return static_cast<float>((2.0 * x - high - low) / (high - low));
  };
  if (stretches_) action = unit(action, low_[k], high_[k]);
  if (options_.family != Family::TanhNormal) return action;
  constexpr float kEdge = 1 - std::numeric_limits<float>::epsilon();
  return std::atanh(std::clamp(unit(action, options_.low, options_.high), -kEdge, kEdge));
}

double Sampler::pick_vector(int64_t i, Random* random) const {
  const std::span<const float> locs = first_.row<float>(i);
  const auto low = static_cast<float>(options_.low);
  const auto high = static_cast<float>(options_.high);
  const double log_root_two_pi = std::log(2 * std::numbers::pi) / 2;
  double log_prob = 0;
  for (std::size_t k = 0; k < locs.size(); ++k) {
    const float loc = locs[k];
    const float scale = at_or_only(second_->row<float>(i), k);
    if (!std::isfinite(loc) || !std::isfinite(scale) || scale < 0 || (scale == 0 && log_prob_)) {
      fail<Error>("instance ", i, ": the policy gave a loc of ", loc, " and a scale of ", scale);
    }
    const bool squashes = options_.family == Family::TanhNormal;
    float& action = action_.row<float>(i)[k];
    float& raw = raw_.row<float>(i)[k];
    if (random == nullptr) {
      raw = raw_behind(action, k);
    } else {
      raw = samples_ ? loc + scale * static_cast<float>(random->normal()) : loc;
      action = squashes ? stretched(std::tanh(raw), low, high) : raw;
      if (stretches_) action = stretched(action, low_[k], high_[k]);
      if (!low_.empty()) action = std::clamp(action, low_[k], high_[k]);
    }
    if (!log_prob_) continue;
    // From the rounded sample, as an update will compute it.
    const double deviation = (double{raw} - loc) / scale;
    log_prob -= deviation * deviation / 2 + log_root_two_pi;
    if (squashes) {
      // 1 - tanh(x)^2 = 4 e^(-2|x|) / (1 + e^(-2|x|))^2, which does not cancel for large x.
      const double sum = 1 + std::exp(-2.0 * std::abs(raw));
      log_prob += 2.0 * std::abs(raw) - std::log(2.0 * (high - low) * scale / (sum * sum));
    } else {
      log_prob -= std::log(double{scale});
    }
  }
  return log_prob;
}

}  // namespace tensordict::rl::internal
