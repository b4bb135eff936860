#include <tensordict/core/index/row_kernel.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/config/pipeline/steps.h>
#include <tensordict/models/modules/batch_statistics.h>
#include <tensordict/models/modules/flat.h>
#include <tensordict/models/modules/heads.h>
#include <tensordict/models/rl/actor.h>
#include <tensordict/models/train/seeding.h>
#include <tensordict/nn/support/key_set.h>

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

bool writes_under(const TensorDictModule& module, const Key& key) {
  return detail::KeySet(module.out_keys()).overlaps(key);
}

ModulePtr checked_policy(ModulePtr policy, const ActionSpace& actions) {
  if (policy == nullptr) fail<TypeError>("the policy is null");
  for (const ActionLeaf& leaf : actions.leaves()) {
    if (writes_under(*policy, leaf.key)) continue;
    fail<KeyError>("the policy writes no ", detail::quote_key(leaf.key),
                   detail::suggest(leaf.key.str(), detail::dotted_names(policy->out_keys())));
  }
  return policy;
}

const Column& written_at(const std::vector<Column>& written, const Key& key) {
  const Column* found = find_column(written, key);
  if (found == nullptr) fail<KeyError>("the policy writes no tensor ", detail::quote_key(key));
  return *found;
}

}  // namespace

Actor::Actor(const ModulePtr& policy, const std::vector<Column>& shown, const ActionSpace& actions,
             const CollectorOptions& options)
    : count_(shown[0].rows),
      modes_(checked_policy(policy, actions)),
      device_(detail::device_of(*policy)),
      inputs_(shown) {
  for (const ActionLeaf& leaf : actions.leaves())
    parts_.push_back({{leaf, shown}, {leaf.key, count_, leaf.space.spec()}});
  Specs specs;
  for (const Column& column : shown) specs.emplace(column.key, column.spec());
  auto whole = std::make_shared<SequentialTensorDict>(detail::named_steps(policy, "policy"));
  const std::map<Key, Key> state = recurrent_state(*whole, specs);
  std::optional<Keys> wanted = options.keys;
  if (wanted) {
    std::erase_if(*wanted, [](const Key& key) { return key[0] == "raw_action"; });
    wanted->emplace_back("action");
    for (const auto& entry : state) wanted->push_back(entry.second);
    whole = whole->select_subsequence(*wanted);
  }
  module_ = with_samplers(*whole, options, wanted);
  if (!parts_[0].sampler && options.explore) let_explore(whole);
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
  for (const Part& part : parts_) {
    if (part.sampler) part.sampler->connect(inputs_, written_);
  }
  std::erase_if(inputs_, [read = detail::KeySet(detail::keys_read_by(*module_))](const Column& input) {
    return !read.covers(input.key);
  });
  shared_inputs_ = share_columns(inputs_, count_);
  if (options.accelerate) accelerated_ = accelerate(module_);
}

/// The steps as one module. If each part depends on just one ProbabilisticModule of its own, Samplers are in their
/// place.
ModulePtr Actor::with_samplers(const SequentialTensorDict& whole, const CollectorOptions& options,
                               const std::optional<Keys>& wanted) {
  std::vector<std::size_t> places;
  for (const Part& part : parts_) {
    const auto behind = whole.select_subsequence(Keys{part.rules.leaf().key});
    if (std::ranges::count_if(behind->steps(), is_sampler) != 1) break;
    const std::string& name = std::ranges::find_if(behind->steps(), is_sampler)->name;
    const std::size_t place = std::ranges::find(whole.steps(), name, &PolicyStep::name) - whole.steps().begin();
    if (std::ranges::count(places, place) == 0) places.push_back(place);
  }
  std::vector<PolicyStep> steps = whole.steps();
  Keys outputs = wanted.value_or(Keys{});
  for (std::size_t k = 0; places.size() == parts_.size() && k < places.size(); ++k) {
    make_sampler(parts_[k], std::span(whole.steps()).subspan(places[k]), options, wanted);
    const ModulePtr sampler = parts_[k].sampler;
    // Eagerly, its many small operations would cost more than a small network.
    steps[places[k]].module = options.accelerate ? sampler : accelerate(sampler);
    outputs.insert(outputs.end(), sampler->out_keys().begin(), sampler->out_keys().end());
  }
  return wanted ? detail::chain(steps, outputs) : std::make_shared<SequentialTensorDict>(std::move(steps));
}

/// `onward` begins with the ProbabilisticModule.
void Actor::make_sampler(Part& part, std::span<const PolicyStep> onward, const CollectorOptions& options,
                         const std::optional<Keys>& wanted) {
  const ActionLeaf& leaf = part.rules.leaf();
  const auto& module = static_cast<const ProbabilisticModule&>(*onward[0].module);
  detail::KeySet needed(wanted.value_or(module.out_keys()));
  const auto* bounds = onward.size() == 1 ? nullptr : dynamic_cast<const detail::ActionBounds*>(onward[1].module.get());
  part.acts_on_sample =
      module.out_keys()[0] == leaf.key && (module.options().family == Family::Categorical) == leaf.space.is_discrete();
  for (const PolicyStep& step : onward.subspan(1)) {
    if (step.module.get() != bounds && writes_under(*step.module, leaf.key)) part.acts_on_sample = false;
    for (const Key& key : detail::keys_read_by(*step.module)) needed.add(key);
  }
  const Interaction interaction = module.options().interaction;
  part.sampler = std::make_shared<Sampler>(
      module, inputs_,
      Sampler::Options{
          .leaf = leaf,
          .samples = interaction == Interaction::Auto ? options.explore : interaction == Interaction::Sample,
          .writes_log_prob = module.out_keys().size() > 1 && needed.covers(module.out_keys()[1]),
          .acts = part.acts_on_sample,
          .bounds = bounds});
}

// A policy that samples by itself does so in training mode. Its other steps, and LibTorch's own layers, such as
// dropout, have no reason to be in it.
void Actor::let_explore(const ModulePtr& policy) {
  for (const ModulePtr& step : detail::flat_steps(policy)) {
    if (dynamic_cast<const ProbabilisticModule*>(step.get()) == nullptr && !writes_under(*step, "action")) continue;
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
  for (const auto& [key, value] : module_->forward(given.copy()).select(module_->out_keys()).items(Scope::Tensors)) {
    written_.emplace_back(key, at::zeros(value.tensor().sizes(), value.tensor().scalar_type()));
  }
  draws_ = !device_.is_cpu() || !at::detail::getDefaultCPUGenerator().get_state().equal(undrawn);
  needs_copies_ = !device_.is_cpu() || !module_->pure() || versions() != before;
}

void Actor::find_outputs(const std::vector<Column>& shown, const std::map<Key, Key>& state,
                         const std::optional<Keys>& keys) {
  const detail::KeySet wanted(keys.value_or(Keys{}));
  for (const Part& part : parts_) {
    const auto& [key, space] = part.rules.leaf();
    const Column& action = outputs_.emplace_back(written_at(written_, key));
    const Spec taken = space.spec();
    if (action.spec() == Spec{.shape = taken.shape, .dtype = taken.dtype}) continue;
    fail<ShapeError>("the policy's ", key.str(), " has shape ", detail::describe(action.spec()),
                     ", but the environment takes ",
                     space.choices > 0 ? c10::str("one of ", space.choices, " choices, as int64")
                                       : "a vector of shape " + detail::describe(taken));
  }
  detail::KeySet apart(Keys{Key("action"), Key(instance_key()[0])});
  for (const Column& column : shown) apart.add(column.key);
  for (const auto& [key, next] : state) {
    carried_.push_back({written_at(inputs_, key), Column(Key("next") / key, written_at(written_, next).tensor)});
    apart.add(key);
    apart.add(next);
  }
  for (const Part& part : parts_) {
    const ActionLeaf& leaf = part.rules.leaf();
    // Of an action with parts, `raw_action` means those that have one.
    const bool has_none = leaf.key.size() > 1 && leaf.space.is_discrete();
    if (!has_none && wanted.covers(leaf.under("raw_action"))) written_at(written_, leaf.under("raw_action"));
  }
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
  for (const Part& part : parts_) {
    if (part.sampler) part.sampler->prepare(random);
  }
  acting_at_random_.clear();
  for (int64_t i = 0; epsilon > 0 && i < count_; ++i) {
    if (random.uniform() >= epsilon) continue;
    acting_at_random_.push_back(i);
    for (const Part& part : parts_) {
      part.rules.draw(part.at_random, i, random);
      if (part.sampler) part.sampler->take(i, part.at_random);
    }
  }
  run(seed);
  for (std::size_t k = 0; k < parts_.size(); ++k) {
    const Part& part = parts_[k];
    if (part.sampler) part.sampler->check();
    for (const int64_t i : acting_at_random_) {
      std::ranges::copy(part.at_random.row<std::byte>(i), outputs_[k].row<std::byte>(i).begin());
    }
    for (int64_t i = 0; i < count_; ++i) part.rules.enforce(outputs_[k], i);
  }
}

void Actor::expect_random() {
  for (const Part& part : parts_) {
    if (part.acts_on_sample && part.sampler->connect_taken(inputs_)) shared_inputs_ = share_columns(inputs_, count_);
  }
  if (std::ranges::all_of(parts_, &Part::acts_on_sample)) return;
  for (const Column& output : outputs_) {
    if (output.key[0] != "log_prob" && output.key[0] != "raw_action") continue;
    fail<ConfigError>("set_epsilon: this policy's ", detail::quote_key(output.key),
                      " would not be that of a random action; leave it out of the collector's keys");
  }
}

std::vector<std::string> Actor::fallbacks() const {
  return accelerated_ ? accelerated_->fallbacks() : std::vector<std::string>();
}

}  // namespace tensordict::rl::internal
