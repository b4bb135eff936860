#include <tensordict/core/support/message.h>
#include <tensordict/models/agents/policy.h>
#include <tensordict/models/modules/flat.h>
#include <tensordict/models/modules/heads.h>
#include <tensordict/models/rl/collector.h>
#include <tensordict/models/support/raw.h>
#include <tensordict/nn/support/scopes.h>

namespace tensordict::detail {
namespace {

void require_written(const char* who, const TensorDictModule& module, const Key& key) {
  if (writes(module, key)) return;
  fail<ConfigError>(who, " must write ", quote_key(key), suggest(key.str(), dotted_names(module.out_keys())));
}

}  // namespace

bool writes(const TensorDictModule& module, const Key& key) {
  return std::ranges::any_of(module.out_keys(), [&](const Key& out) { return key.starts_with(out); });
}

void check_writes(const char* who, const ModulePtr& module, const Key& key, int64_t width, const TensorDict& example) {
  require_written(who, *module, key);
  const KeepRandomState random_state;
  const LenientDistributions lenient;
  Network network(module, Keys{key}, {.fuse = false});
  network.predict(example);
  if (std::ssize(network.output()) == width) return;
  fail<ConfigError>(who, "'s ", quote_key(key), " has a width of ", network.output().size(), ", but ", width,
                    " is needed");
}

PolicyLayout::PolicyLayout(const ModulePtr& model, const rl::Environment& environment)
    : specs_(environment.specs()), actions_(environment.actions()), state_(rl::recurrent_state(*model, specs_)) {
  require_written("the model", *model, "action");
  for (const ModulePtr& step : flat_steps(part_that_writes(model, {"action"}))) {
    if (const auto* sampler = dynamic_cast<const ProbabilisticModule*>(step.get())) {
      if (sampler_ != nullptr)
        fail<ConfigError>("the model's action must come from one distribution, not from several");
      sampler_ = sampler;
    } else if (sampler_ != nullptr) {
      tail_.push_back(step);
    }
  }
  const bool discrete = actions_.is_discrete();
  if (sampler_ == nullptr) {
    parameters_ = discrete ? Keys{"logits"} : Keys{"loc", "scale"};
  } else if (discrete != (sampler_->options().family == Family::Categorical)) {
    fail<ConfigError>("the environment's actions are ", discrete ? "discrete" : "continuous",
                      ", and the model's are not; use a ", discrete ? "discrete_actor" : "continuous_actor");
  } else if (discrete && !tail_.empty()) {
    fail<ConfigError>("the model must write its categorical choice to \"action\" as it is");
  } else {
    parameters_ = sampler_->in_keys();
    if (discrete && parameters_.size() == 2) {
      mask_ = parameters_.back();
      parameters_.pop_back();
    }
  }
  if (mask_ && writes(*model, *mask_)) masking_.emplace(model, Keys{*mask_});
  for (const auto& entry : specs_) seen_.push_back(entry.first);
  for (const auto& entry : state_) seen_.push_back(entry.first);
  for (const Key& key : parameters_) check_writes("the model", model, key, width(), example());
  if (!discrete) find_bounds();
}

void PolicyLayout::find_bounds() {
  low_ = actions_.low;
  high_ = actions_.high;
  const auto* bounds = tail_.empty() ? nullptr : dynamic_cast<const ActionBounds*>(tail_.back().get());
  const bool is_squashed = sampler_ != nullptr && tail_.empty() && sampler_->options().family == Family::TanhNormal;
  for (std::size_t k = 0; k < low_.size() && (bounds != nullptr || is_squashed); ++k) {
    const auto of = [&](const at::Tensor& bound) {
      return bound.expand(width())[static_cast<int64_t>(k)].item<float>();
    };
    const float low = is_squashed ? static_cast<float>(sampler_->options().low) : of(bounds->low());
    const float high = is_squashed ? static_cast<float>(sampler_->options().high) : of(bounds->high());
    if (low < low_[k] || high > high_[k]) {
      fail<ConfigError>("the model's action goes from ", low, " to ", high, ", beyond the environment's ", low_[k],
                        " to ", high_[k]);
    }
    low_[k] = low;
    high_[k] = high;
  }
}

TensorDict PolicyLayout::inputs(const TensorDict& steps) const {
  return steps.select(seen_).set("is_init", steps.get("is_init"));
}

TensorDict PolicyLayout::next_inputs(const TensorDict& steps) const {
  return steps.get_tensordict("next").select(seen_).set("is_init", at::zeros(steps.batch_size(), at::kBool));
}

TensorDict PolicyLayout::example() const {
  TensorDict row({{"is_init", at::ones({}, at::kBool)}}, {});
  for (const auto& [key, spec] : specs_)
    row.set(key, at::full(spec.shape, spec.dtype == at::kBool ? 1 : 0, spec.dtype));
  return row.reshape({1});
}

at::Tensor PolicyLayout::mask(const TensorDict& inputs) {
  const at::Tensor legal = specs_.contains("legal") ? readable(inputs.get("legal"), at::kBool) : at::Tensor();
  if (!mask_) return legal;
  if (masking_) masking_->predict(inputs);
  const at::Tensor allowed = masking_
                                 ? at::tensor(at::ArrayRef<float>(masking_->output().data(), masking_->output().size()))
                                 : inputs.get(*mask_);
  const at::Tensor own = readable(allowed.reshape({inputs.numel(), -1}).expand({-1, width()}), at::kBool);
  return legal.defined() ? own & legal.view_as(own) : own;
}

}  // namespace tensordict::detail
