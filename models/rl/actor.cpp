#include <tensordict/core/index/row_kernel.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/config/pipeline/steps.h>
#include <tensordict/models/modules/batch_statistics.h>
#include <tensordict/models/modules/flat.h>
#include <tensordict/models/modules/heads.h>
#include <tensordict/models/rl/actor.h>
#include <tensordict/models/train/seeding.h>
#include <tensordict/nn/support/key_set.h>

#include <cmath>
#include <typeinfo>

namespace tensordict::rl::internal {
namespace {

using detail::fail;
using PolicyStep = SequentialTensorDict::Step;

/// A subclass may do anything in its `compute`.
bool is_sampler(const PolicyStep& step) {
  const TensorDictModule& module = *step.module;
  return typeid(module) == typeid(ProbabilisticModule);
}

bool writes_action(const TensorDictModule& module) { return detail::KeySet(module.out_keys()).covers("action"); }

ModulePtr checked_policy(ModulePtr policy) {
  if (policy == nullptr) fail<TypeError>("the policy is null");
  if (writes_action(*policy)) return policy;
  fail<KeyError>("the policy writes no \"action\"",
                 detail::suggest("action", detail::dotted_names(policy->out_keys())));
}

const Column& written_at(const std::vector<Column>& written, const Key& key) {
  const Column* found = find_column(written, key);
  if (found == nullptr) fail<KeyError>("the policy writes no tensor ", detail::quote_key(key));
  return *found;
}

}  // namespace

Actor::Actor(const ModulePtr& policy, const std::vector<Column>& shown, const ActionSpace& actions,
             const CollectorOptions& options)
    : actions_(&actions),
      count_(shown[0].rows),
      modes_(checked_policy(policy)),
      device_(detail::device_of(*policy)),
      inputs_(shown),
      random_actions_("action", count_, actions.spec()) {
  if (const Column* legal = find_column(shown, "legal")) legal_ = *legal;
  Specs specs;
  for (const Column& column : shown) specs.emplace(column.key, column.spec());
  auto whole = std::make_shared<SequentialTensorDict>(detail::named_steps(policy, "policy"));
  const std::map<Key, Key> state = recurrent_state(*whole, specs);
  std::optional<Keys> wanted = options.keys;
  if (wanted) {
    std::erase(*wanted, Key("raw_action"));
    wanted->emplace_back("action");
    for (const auto& entry : state) wanted->push_back(entry.second);
    whole = whole->select_subsequence(*wanted);
  }
  module_ = with_sampler(*whole, options, wanted);
  if (!sampler_ && options.explore) let_explore(whole);
  for (const Key& key : module_->in_keys()) {
    if (std::ranges::any_of(shown, [&](const Column& input) { return input.key.starts_with(key); })) continue;
    std::vector<std::string> known;
    for (const auto& entry : specs) known.push_back(entry.first.str());
    fail<KeyError>("the policy reads ", detail::quote_key(key), ", which the environment does not show",
                   detail::suggest(key.str(), known));
  }

  // The first call shows the shapes of the state and of the noise, and the second what is done with a state.
  try_out();
  for (const auto& [key, next] : state) inputs_.emplace_back(key, count_, written_at(written_, next).spec());
  if (!state.empty()) try_out();
  find_outputs(shown, state, options.keys);
  if (sampler_) sampler_->connect(inputs_, written_);
  std::erase_if(inputs_, [read = detail::KeySet(detail::keys_read_by(*module_))](const Column& input) {
    return !read.covers(input.key);
  });
  shared_inputs_ = share_columns(inputs_, count_);
  if (options.accelerate) accelerated_ = accelerate(module_);
}

/// The steps as one module. If `action` depends on just one ProbabilisticModule, `sampler_` is in its place.
ModulePtr Actor::with_sampler(const SequentialTensorDict& whole, const CollectorOptions& options,
                              const std::optional<Keys>& wanted) {
  std::vector<PolicyStep> steps = whole.steps();
  Keys outputs = wanted.value_or(Keys{});
  if (const auto behind = whole.select_subsequence({"action"});
      std::ranges::count_if(behind->steps(), is_sampler) == 1) {
    const auto own =
        std::ranges::find(steps, std::ranges::find_if(behind->steps(), is_sampler)->name, &PolicyStep::name);
    const auto& module = static_cast<const ProbabilisticModule&>(*own->module);
    detail::KeySet needed(wanted.value_or(module.out_keys()));
    const auto* bounds =
        own + 1 == steps.end() ? nullptr : dynamic_cast<const detail::ActionBounds*>(own[1].module.get());
    acts_on_sample_ = module.out_keys()[0] == Key("action") &&
                      (module.options().family == Family::Categorical) == actions_->is_discrete();
    for (auto step = own + 1; step != steps.end(); ++step) {
      if (step->module.get() != bounds && writes_action(*step->module)) acts_on_sample_ = false;
      for (const Key& key : detail::keys_read_by(*step->module)) needed.add(key);
    }
    const Interaction interaction = module.options().interaction;
    own->module = sampler_ = std::make_shared<Sampler>(
        module, inputs_,
        Sampler::Options{
            .samples = interaction == Interaction::Auto ? options.explore : interaction == Interaction::Sample,
            .writes_log_prob = module.out_keys().size() > 1 && needed.covers(module.out_keys()[1]),
            .actions = acts_on_sample_ ? actions_ : nullptr,
            .bounds = bounds});
    // Eagerly, its many small operations would cost more than a small network.
    if (!options.accelerate) own->module = accelerate(sampler_);
    outputs.insert(outputs.end(), sampler_->out_keys().begin(), sampler_->out_keys().end());
  }
  return wanted ? detail::chain(steps, outputs) : std::make_shared<SequentialTensorDict>(std::move(steps));
}

// A policy that samples by itself does so in training mode. Its other steps, and LibTorch's own layers, such as
// dropout, have no reason to be in it.
void Actor::let_explore(const ModulePtr& policy) {
  for (const ModulePtr& step : detail::flat_steps(policy)) {
    if (dynamic_cast<const ProbabilisticModule*>(step.get()) == nullptr && !writes_action(*step)) continue;
    explorers_.push_back(step);
    for (const auto& part : step->modules()) {
      const bool is_layer = part != step && part->name().starts_with("torch::nn::") && part->children().empty();
      if (is_layer || detail::is_batch_norm(*part)) resting_.push_back(part);
    }
  }
}

detail::Modes::Held Actor::acting() {
  is_current_ = false;
  detail::Modes::Held held = modes_.evaluating();
  for (const ModulePtr& step : explorers_) step->train();
  for (const auto& part : resting_) part->eval();
  return held;
}

TensorDict Actor::copies_of_inputs() const {
  TensorDict td({}, {count_});
  for (const Column& input : inputs_) {
    const at::Tensor copy = detail::allocate(input.tensor.sizes(), input.tensor.scalar_type());
    std::copy_n(input.data, copy.nbytes(), detail::bytes_for_writing(copy));
    td.set(input.key, device_.is_cpu() ? copy : copy.to(device_));
  }
  return td;
}

/// Finds out what the module writes, and what it must be guarded from: both guards cost more than a small network.
void Actor::try_out() {
  const detail::Modes::Held held = acting();
  const c10::InferenceMode with_versions(false);
  const at::NoGradGuard no_grad;
  const detail::SeededGenerators seeded(0, device_);
  const at::Tensor undrawn = at::detail::getDefaultCPUGenerator().get_state();
  const TensorDict given = copies_of_inputs();
  const auto versions = [&] {
    int64_t sum = 0;
    for (const Value& input : given.values(Scope::Leaves)) sum += input.tensor()._version();
    return sum;
  };
  const int64_t before = versions();
  written_.clear();
  for (const auto& [key, value] : module_->forward(given.copy()).select(module_->out_keys()).items(Scope::Leaves)) {
    written_.emplace_back(key, at::zeros(value.tensor().sizes(), value.tensor().scalar_type()));
  }
  draws_ = !device_.is_cpu() || !at::detail::getDefaultCPUGenerator().get_state().equal(undrawn);
  needs_copies_ = !device_.is_cpu() || !module_->pure() || versions() != before;
}

void Actor::find_outputs(const std::vector<Column>& shown, const std::map<Key, Key>& state,
                         const std::optional<Keys>& keys) {
  const Column& action = outputs_.emplace_back(written_at(written_, "action"));
  const Spec taken = actions_->spec();
  if (action.spec() != Spec{.shape = taken.shape, .dtype = taken.dtype}) {
    fail<ShapeError>("the policy's action has shape ", detail::describe(action.spec()), ", but the environment takes ",
                     actions_->is_discrete() ? c10::str("one of ", actions_->choices, " choices, as int64")
                                             : "a vector of shape " + detail::describe(taken));
  }
  detail::KeySet apart(Keys{Key("action"), Key(instance_key()[0])});
  for (const Column& column : shown) apart.add(column.key);
  for (const auto& [key, next] : state) {
    carried_.push_back({written_at(inputs_, key), Column(Key("next") / key, written_at(written_, next).tensor)});
    apart.add(key);
    apart.add(next);
  }
  const detail::KeySet wanted(keys.value_or(Keys{}));
  if (wanted.covers("raw_action")) written_at(written_, "raw_action");
  for (const Column& column : written_) {
    if (!apart.covers(column.key) && (!keys || wanted.covers(column.key))) outputs_.push_back(column);
  }
}

/// `seed` is for whatever the module draws from LibTorch's generators.
void Actor::run(std::uint64_t seed) {
  const at::NoGradGuard no_grad;
  std::optional<detail::SeededGenerators> seeded;
  if (draws_) seeded.emplace(seed, device_);
  if (!std::exchange(is_current_, true) || !repetition_.again()) {
    TensorDictModule& module = accelerated_ ? *accelerated_ : *module_;
    const TensorDict td = needs_copies_  ? module.forward(copies_of_inputs())
                          : accelerated_ ? repetition_.forward(*accelerated_, shared_inputs_)
                                         : module.forward(shared_inputs_.copy());
    results_.clear();
    for (const Column& column : written_) results_.push_back(column.entry_of("the policy", td, column.key, count_));
  }
  for (std::size_t k = 0; k < written_.size(); ++k) written_[k].read(results_[k]);
}

void Actor::act(Random& random, double epsilon) {
  const std::uint64_t seed = random.bits();
  if (sampler_) sampler_->prepare(random);
  acting_at_random_.clear();
  for (int64_t i = 0; epsilon > 0 && i < count_; ++i) {
    if (random.uniform() >= epsilon) continue;
    choose_at_random(acting_at_random_.emplace_back(i), random);
    if (sampler_) sampler_->take(i, random_actions_);
  }
  run(seed);
  if (sampler_) sampler_->check();
  for (const int64_t i : acting_at_random_) {
    std::ranges::copy(random_actions_.row<std::byte>(i), outputs_[0].row<std::byte>(i).begin());
  }
  for (int64_t i = 0; i < count_; ++i) check_action(i);
}

void Actor::expect_random() {
  if (acts_on_sample_ && sampler_->connect_taken(inputs_)) shared_inputs_ = share_columns(inputs_, count_);
  for (const char* key : {"log_prob", "raw_action"}) {
    if (acts_on_sample_ || find_column(outputs_, key) == nullptr) continue;
    fail<ConfigError>("set_epsilon: this policy's ", detail::quote(key),
                      " would not be that of a random action; leave it out of the collector's keys");
  }
}

/// Clips a vector to the bounds.
void Actor::check_action(int64_t i) const {
  for (std::size_t k = 0; k < actions_->low.size(); ++k) {
    float& x = outputs_[0].row<float>(i)[k];
    if (std::isnan(x)) fail<Error>("instance ", i, ": the policy gave an action that is NaN");
    x = std::clamp(x, actions_->low[k], actions_->high[k]);
  }
  if (!actions_->is_discrete()) return;
  const int64_t choice = outputs_[0].row<int64_t>(i)[0];
  if (choice < 0 || choice >= actions_->choices) {
    fail<Error>("instance ", i, ": the action ", choice, " is none of the ", actions_->choices, " choices");
  }
  if (!legal_ || legal_->row<bool>(i)[choice]) return;
  fail<Error>("instance ", i, ": the action ", choice, " is not allowed now; let the policy read \"legal\"");
}

void Actor::choose_at_random(int64_t i, Random& random) const {
  for (std::size_t k = 0; k < actions_->low.size(); ++k) {
    random_actions_.row<float>(i)[k] = static_cast<float>(random.uniform(actions_->low[k], actions_->high[k]));
  }
  if (!actions_->is_discrete()) return;
  const int64_t allowed = legal_ ? std::ranges::count(legal_->row<bool>(i), true) : actions_->choices;
  if (allowed == 0) fail<Error>("instance ", i, ": no choice is allowed");
  // The one that has so many allowed choices before it.
  int64_t choice = random.below(allowed);
  for (int64_t k = 0; legal_ && k <= choice; ++k) choice += legal_->row<bool>(i)[k] ? 0 : 1;
  random_actions_.row<int64_t>(i)[0] = choice;
}

std::vector<std::string> Actor::fallbacks() const {
  return accelerated_ ? accelerated_->fallbacks() : std::vector<std::string>();
}

}  // namespace tensordict::rl::internal
