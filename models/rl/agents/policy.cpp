#include <tensordict/core/support/message.h>
#include <tensordict/models/modules/flat.h>
#include <tensordict/models/modules/heads.h>
#include <tensordict/models/rl/agents/policy.h>
#include <tensordict/models/rl/collector.h>
#include <tensordict/models/rl/team.h>
#include <tensordict/models/train/options.h>
#include <tensordict/nn/support/key_set.h>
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

ModulePtr part_for(const ModulePtr& model, Keys wanted, const Keys& given) {
  std::erase_if(wanted, [&, written = KeySet(model->out_keys())](const Key& key) { return !written.overlaps(key); });
  const ModulePtr part = part_that_writes(model, wanted);
  const auto is_lost = [&, kept = KeySet(given), asked = KeySet(wanted)](const Key& key) {
    return kept.overlaps(key) && !asked.overlaps(key);
  };
  return std::ranges::any_of(part->out_keys(), is_lost) ? with_outputs(part, wanted) : part;
}

Keys with_keys_of(const TensorDictModule& module, const Keys& provided, Keys keys) {
  for (const Key& key : keys_read_by(module)) {
    if (std::ranges::count(provided, key) == 0) keys.push_back(key);
  }
  return keys;
}

TensorDict try_on(const ModulePtr& module, const TensorDict& example) {
  const KeepRandomState random_state;
  const LenientDistributions lenient;
  const Evaluating evaluating(*module);
  return module->forward(example.to(device_for({}, module.get())).copy());
}

void check_writes(const char* who, const ModulePtr& module, const Key& key, int64_t width, const TensorDict& example) {
  require_written(who, *module, key);
  const int64_t written = try_on(part_that_writes(module, Keys{key}), example).get(key).numel();
  if (written == width) return;
  fail<ConfigError>(who, "'s ", quote_key(key), " has a width of ", written, ", but ", width, " is needed");
}

PolicyLayout::PolicyLayout(const ModulePtr& model, const rl::Environment& environment)
    : specs_(rl::internal::specs_for(environment, model.get())),
      actions_(environment.actions()),
      state_(rl::recurrent_state(*model, specs_)) {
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
      masks_.push_back(parameters_.back());
      parameters_.pop_back();
    }
  }
  if (specs_.contains("legal") && std::ranges::count(masks_, Key("legal")) == 0) masks_.emplace_back("legal");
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
    const auto low = static_cast<float>(is_squashed ? sampler_->options().low : at_or_only(bounds->low(), k));
    const auto high = static_cast<float>(is_squashed ? sampler_->options().high : at_or_only(bounds->high(), k));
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

Keys PolicyLayout::input_keys() const {
  Keys keys = seen_;
  keys.emplace_back("is_init");
  return keys;
}

}  // namespace tensordict::detail
