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

void find_bounds(PolicyPart& part) {
  const ProbabilisticModule* sampler = part.sampler;
  const auto* bounds = part.tail.empty() ? nullptr : dynamic_cast<const ActionBounds*>(part.tail.back().get());
  const bool is_squashed = sampler != nullptr && part.tail.empty() && sampler->options().family == Family::TanhNormal;
  for (std::size_t k = 0; k < part.low.size() && (bounds != nullptr || is_squashed); ++k) {
    const auto low = static_cast<float>(is_squashed ? sampler->options().low : at_or_only(bounds->low(), k));
    const auto high = static_cast<float>(is_squashed ? sampler->options().high : at_or_only(bounds->high(), k));
    if (low < part.low[k] || high > part.high[k]) {
      fail<ConfigError>("the model's ", part.leaf.key.str(), " goes from ", low, " to ", high,
                        ", beyond the environment's ", part.low[k], " to ", part.high[k]);
    }
    part.low[k] = low;
    part.high[k] = high;
  }
}

PolicyPart find_part(const ModulePtr& model, const rl::ActionLeaf& leaf, const Specs& shown) {
  const bool discrete = leaf.space.is_discrete();
  const char* const actor = discrete ? "discrete_actor" : "continuous_actor";
  if (leaf.key.size() > 1 && !writes(*model, leaf.key)) {
    fail<ConfigError>("the model must write ", quote_key(leaf.key), "; add a ", actor);
  }
  require_written("the model", *model, leaf.key);
  PolicyPart part{.leaf = leaf, .low = leaf.space.low, .high = leaf.space.high};
  for (const ModulePtr& step : flat_steps(part_that_writes(model, Keys{leaf.key}))) {
    if (const auto* sampler = dynamic_cast<const ProbabilisticModule*>(step.get())) {
      if (part.sampler != nullptr) {
        fail<ConfigError>("the model's ", leaf.key.str(), " must come from one distribution, not from several");
      }
      part.sampler = sampler;
    } else if (part.sampler != nullptr) {
      part.tail.push_back(step);
    }
  }
  if (part.sampler == nullptr) {
    part.parameters = discrete ? Keys{leaf.under("logits")} : Keys{leaf.under("loc"), leaf.under("scale")};
  } else if (discrete != (part.sampler->options().family == Family::Categorical)) {
    fail<ConfigError>("the environment's actions", leaf.key.size() > 1 ? " at " + quote_key(leaf.key) : "", " are ",
                      discrete ? "discrete" : "continuous", ", and the model's are not; use a ", actor);
  } else if (discrete && (!part.tail.empty() || part.sampler->out_keys()[0] != leaf.key)) {
    fail<ConfigError>("the model must write its categorical choice to ", quote_key(leaf.key), " as it is");
  } else {
    rl::internal::check_several(part.sampler->options(), leaf);
    part.parameters = part.sampler->in_keys();
    if (discrete && part.parameters.size() == 2) {
      part.masks.push_back(part.parameters.back());
      part.parameters.pop_back();
    }
  }
  const Key legal = leaf.under("legal");
  if (shown.contains(legal) && std::ranges::count(part.masks, legal) == 0) part.masks.push_back(legal);
  return part;
}

}  // namespace

void require_single(const char* algorithm, const rl::ActionSpace& actions) {
  if (actions.parts.empty() && actions.several.empty()) return;
  fail<ConfigError>(algorithm, " needs a single action, and this environment's has ",
                    actions.parts.empty() ? "several choices" : "named parts", "; use PPO");
}

Key sample_key(const rl::ActionLeaf& leaf) { return leaf.space.is_discrete() ? leaf.key : leaf.under("raw_action"); }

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
    : specs_(rl::internal::specs_for(environment, model.get())), state_(rl::recurrent_state(*model, specs_)) {
  for (const auto& entry : specs_) seen_.push_back(entry.first);
  for (const auto& entry : state_) seen_.push_back(entry.first);
  std::map<Key, Key> described;  // the leaf of each parameter
  for (const rl::ActionLeaf& leaf : environment.actions().leaves()) {
    const PolicyPart& part = parts_.emplace_back(find_part(model, leaf, specs_));
    for (const Key& key : part.parameters) {
      if (const Key& owner = described.emplace(key, leaf.key).first->second; owner != leaf.key) {
        fail<ConfigError>("the model's ", quote_key(owner), " and ", quote_key(leaf.key), " both come from ",
                          quote_key(key), "; give each its own key");
      }
    }
  }
  for (PolicyPart& part : parts_) {
    for (const Key& key : part.parameters) check_writes("the model", model, key, part.leaf.space.width(), example());
    find_bounds(part);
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
