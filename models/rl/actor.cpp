#include <tensordict/core/support/message.h>
#include <tensordict/models/config/pipeline/steps.h>
#include <tensordict/models/modules/batch_statistics.h>
#include <tensordict/models/modules/flat.h>
#include <tensordict/models/rl/actor.h>
#include <tensordict/nn/sequential.h>
#include <tensordict/nn/support/key_set.h>

#include <typeinfo>

namespace tensordict::rl::internal {
namespace {

using detail::fail;
using PolicySteps = std::vector<SequentialTensorDict::Step>;

/// A subclass may do anything in its `compute`.
bool is_sampler(const SequentialTensorDict::Step& step) {
  const TensorDictModule& module = *step.module;
  return typeid(module) == typeid(ProbabilisticModule);
}

/// The place in `whole` of the sampler that `action` depends on, if there is just one.
std::optional<std::size_t> find_sampler(const SequentialTensorDict& whole) {
  const PolicySteps behind = whole.select_subsequence({"action"})->steps();
  if (std::ranges::count_if(behind, is_sampler) != 1) return std::nullopt;
  const std::string& name = std::ranges::find_if(behind, is_sampler)->name;
  return std::ranges::find(whole.steps(), name, &SequentialTensorDict::Step::name) - whole.steps().begin();
}

ModulePtr not_null(ModulePtr policy) {
  if (policy == nullptr) fail<TypeError>("the policy is null");
  return policy;
}

const Column& written_at(const Visible& visible, const Key& key) {
  const auto found = visible.find(key);
  if (found == visible.end()) fail<KeyError>("the policy writes no tensor ", detail::quote_key(key));
  return found->second;
}

bool picks_choice(const ProbabilisticModule& sampler, const ActionSpace& actions) {
  return sampler.out_keys()[0] == Key("action") && sampler.options().family == Family::Categorical &&
         actions.is_discrete();
}

}  // namespace

Actor::Actor(const ModulePtr& policy, const std::vector<Column>& inputs, ActionSpace actions,
             const CollectorOptions& options)
    : actions_(std::move(actions)), count_(inputs[0].tensor.size(0)), modes_(not_null(policy)) {
  if (!detail::KeySet(policy->out_keys()).covers("action")) {
    fail<KeyError>("the policy writes no \"action\"",
                   detail::suggest("action", detail::dotted_names(policy->out_keys())));
  }
  Visible visible;
  Specs shown;
  for (const Column& column : inputs) {
    visible.emplace(column.key, column);
    shown.emplace(column.key, column.spec());
  }
  if (const Column* legal = find_column(inputs, "legal")) legal_ = *legal;

  auto whole = std::make_shared<SequentialTensorDict>(detail::named_steps(policy, "policy"));
  const std::map<Key, Key> state = recurrent_state(*whole, shown);
  std::optional<Keys> wanted = options.keys;
  if (wanted) {
    std::erase(*wanted, Key("raw_action"));
    wanted->emplace_back("action");
    for (const auto& entry : state) wanted->push_back(entry.second);
    whole = whole->select_subsequence(*wanted);
  }
  if (!state.empty()) {
    const detail::Modes::Held evaluating = modes_.evaluating();
    Visible without_state = visible;
    const Stage for_shapes(whole, /*accelerated=*/false, count_, without_state);
    for (const auto& [key, next] : state) {
      visible.emplace(key, Column(key, count_, written_at(without_state, next).spec()));
    }
  }
  const Visible before = visible;

  const std::optional<std::size_t> place = find_sampler(*whole);
  if (!place && options.explore) let_explore(whole);
  const detail::Modes::Held held = acting();
  const auto add_stage = [&](std::optional<Stage>& stage, PolicySteps part, const std::optional<Keys>& outputs) {
    if (part.empty()) return;
    const ModulePtr module =
        outputs ? detail::chain(part, *outputs) : std::make_shared<SequentialTensorDict>(std::move(part));
    stage.emplace(module, options.accelerate, count_, visible);
  };
  if (place) {
    const auto sampler = whole->steps().begin() + static_cast<std::ptrdiff_t>(*place);
    std::optional<Keys> from_head = wanted;
    for (auto step = sampler; from_head && step != whole->steps().end(); ++step) {
      std::ranges::move(detail::keys_read_by(*step->module), std::back_inserter(*from_head));
    }
    add_stage(head_, {whole->steps().begin(), sampler}, from_head);
    const auto& module = static_cast<const ProbabilisticModule&>(*sampler->module);
    sampler_.emplace(module, options.explore, count_, visible);
    if (picks_choice(module, actions_)) sampler_->choose_among(actions_.choices, legal_);
    auto rest = sampler + 1;
    if (rest != whole->steps().end() && sampler_->take_over(*rest->module)) ++rest;
    Random for_example(0);
    sampler_->run(for_example);
    add_stage(tail_, {rest, whole->steps().end()}, wanted);
  } else {
    add_stage(head_, whole->steps(), wanted);
  }

  for (const auto& [key, next] : state) {
    carried_.push_back({before.at(key), Column(Key("next") / key, written_at(visible, next).tensor)});
    visible.erase(key);
    visible.erase(next);
  }
  find_outputs(visible, inputs, options.keys);
}

// A policy that samples by itself does so in training mode. Its other steps, and LibTorch's own layers, such as
// dropout, have no reason to be in it.
void Actor::let_explore(const ModulePtr& policy) {
  for (const ModulePtr& step : detail::flat_steps(policy)) {
    const bool samples = dynamic_cast<const ProbabilisticModule*>(step.get()) != nullptr;
    if (!samples && !detail::KeySet(step->out_keys()).covers("action")) continue;
    explorers_.push_back(step);
    for (const auto& part : step->modules()) {
      const bool is_layer = part != step && part->name().starts_with("torch::nn::") && part->children().empty();
      if (is_layer || detail::is_batch_norm(*part)) resting_.push_back(part);
    }
  }
}

detail::Modes::Held Actor::acting() {
  for (std::optional<Stage>* stage : {&head_, &tail_}) {
    if (*stage) (*stage)->begin();
  }
  detail::Modes::Held held = modes_.evaluating();
  for (const ModulePtr& step : explorers_) step->train();
  for (const auto& part : resting_) part->eval();
  return held;
}

void Actor::find_outputs(const Visible& visible, const std::vector<Column>& inputs, const std::optional<Keys>& keys) {
  const Column& action = outputs_.emplace_back(written_at(visible, "action"));
  const Spec taken = actions_.spec();
  if (action.spec() != Spec{.shape = taken.shape, .dtype = taken.dtype}) {
    fail<ShapeError>("the policy's action has shape ", detail::describe(action.spec()), ", but the environment takes ",
                     actions_.is_discrete() ? c10::str("one of ", actions_.choices, " choices, as int64")
                                            : "a vector of shape " + detail::describe(taken));
  }
  const detail::KeySet wanted(keys.value_or(Keys{}));
  if (wanted.covers("raw_action")) written_at(visible, "raw_action");
  for (const auto& [key, column] : visible) {
    const bool is_output = key != Key("action") && find_column(inputs, key) == nullptr;
    if (is_output && (!keys || wanted.covers(key))) outputs_.push_back(column);
  }
}

void Actor::act(Random& random, double epsilon) {
  const std::uint64_t seed = random.bits();
  if (head_) head_->run(seed);
  if (sampler_) sampler_->run(random);
  const bool is_sampled = acts_on_sample();
  if (tail_ && !is_sampled) tail_->run(seed + 1);
  for (int64_t i = 0; i < count_; ++i) {
    if (epsilon > 0 && random.uniform() < epsilon) {
      act_at_random(i, random);
      if (sampler_ && is_sampled) sampler_->describe(i);
    }
    if (actions_.is_discrete()) check_choice(i);
    for (std::size_t k = 0; k < actions_.low.size(); ++k) {
      float& x = outputs_[0].row<float>(i)[k];
      if (std::isnan(x)) fail<Error>("instance ", i, ": the policy gave an action that is NaN");
      x = std::clamp(x, actions_.low[k], actions_.high[k]);
    }
  }
  if (tail_ && is_sampled) tail_->run(seed + 1);
}

bool Actor::acts_on_sample() const { return sampler_ && sampler_->action().data == outputs_[0].data; }

void Actor::check_can_act_at_random() const {
  for (const char* key : {"log_prob", "raw_action"}) {
    if (acts_on_sample() || find_column(outputs_, key) == nullptr) continue;
    fail<ConfigError>("set_epsilon: this policy's ", detail::quote(key),
                      " would not be that of a random action; leave it out of the collector's keys");
  }
}

void Actor::check_choice(int64_t i) const {
  const int64_t choice = outputs_[0].all<int64_t>()[i];
  if (choice < 0 || choice >= actions_.choices) {
    fail<Error>("instance ", i, ": the action ", choice, " is none of the ", actions_.choices, " choices");
  }
  if (!legal_ || legal_->row<bool>(i)[choice]) return;
  fail<Error>("instance ", i, ": the action ", choice, " is not allowed now; let the policy read \"legal\"");
}

void Actor::act_at_random(int64_t i, Random& random) const {
  for (std::size_t k = 0; k < actions_.low.size(); ++k) {
    outputs_[0].row<float>(i)[k] = static_cast<float>(random.uniform(actions_.low[k], actions_.high[k]));
  }
  if (!actions_.is_discrete()) return;
  int64_t& choice = outputs_[0].all<int64_t>()[i];
  if (!legal_) {
    choice = random.below(actions_.choices);
    return;
  }
  const std::span<const bool> allowed = legal_->row<bool>(i);
  const int64_t count = std::ranges::count(allowed, true);
  if (count == 0) fail<Error>("instance ", i, ": no choice is allowed");
  int64_t left = random.below(count);
  for (int64_t k = 0; k < actions_.choices; ++k) {
    if (allowed[k] && left-- == 0) choice = k;
  }
}

std::vector<std::string> Actor::fallbacks() const {
  std::vector<std::string> all = head_ ? head_->fallbacks() : std::vector<std::string>();
  if (tail_) std::ranges::move(tail_->fallbacks(), std::back_inserter(all));
  return all;
}

}  // namespace tensordict::rl::internal
