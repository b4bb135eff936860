#include <tensordict/core/support/message.h>
#include <tensordict/nn/sequential.h>
#include <tensordict/nn/support/key_set.h>
#include <tensordict/nn/support/module_access.h>

#include <algorithm>
#include <ranges>
#include <unordered_set>

namespace tensordict {
namespace {

using detail::fail;
using detail::KeySet;
using Step = SequentialTensorDict::Step;

/// A new sequence is in evaluation mode if all of its steps are.
bool starts_training(const std::vector<Step>& steps) {
  return steps.empty() ||
         std::ranges::any_of(steps, [](const Step& step) { return step.module && step.module->is_training(); });
}

}  // namespace

struct SequentialTensorDict::Flow {
  explicit Flow(const std::vector<Step>& steps) {
    for (const Step& step : steps) {
      if (!step.module) fail<TypeError>("SequentialTensorDict: step ", &step - steps.data(), " is null");
      for (const Key& key : step.module->in_keys()) {
        // Where earlier steps wrote part of a nested input, the rest of it may or may not be there.
        if (!written.covers(key)) (written.overlaps(key) ? optional : required).add(key);
      }
      for (const Key& key : step.module->optional_keys()) {
        if (!written.covers(key)) optional.add(key);
      }
      for (const Key& key : step.module->out_keys()) {
        if (written.covers(key)) continue;
        written.remove(key);
        written.add(key);
      }
    }
    for (const Key& key : required.list()) optional.remove(key);
  }

  KeySet required;
  KeySet optional;
  KeySet written;
};

struct SequentialTensorDict::Selection {
  /// Walks backwards, and leaves `needed` holding the keys that are wanted before the sequence.
  std::shared_ptr<SequentialTensorDict> prune(const SequentialTensorDict& sequence) {
    std::vector<Step> kept;
    for (const Step& step : std::views::reverse(sequence.steps())) {
      const TensorDictModule& module = *step.module;
      if (std::ranges::none_of(module.out_keys(), [&](const Key& key) { return needed.overlaps(key); })) continue;
      if (const auto* nested = dynamic_cast<const SequentialTensorDict*>(&module)) {
        kept.emplace_back(step.name, prune(*nested));
        continue;
      }
      kept.push_back(step);
      for (const Key& key : module.out_keys()) needed.remove(key);
      for (const Key& key : module.in_keys()) needed.add(key);
      for (const Key& key : module.optional_keys()) needed.add(key);
    }
    std::ranges::reverse(kept);
    const Flow flow(kept);
    return std::shared_ptr<SequentialTensorDict>(
        new SequentialTensorDict(flow, std::move(kept), sequence.is_training()));
  }

  KeySet needed;
};

SequentialTensorDict::SequentialTensorDict(std::vector<Step> steps)
    : SequentialTensorDict(Flow(steps), std::move(steps), starts_training(steps)) {}

SequentialTensorDict::SequentialTensorDict(const Flow& flow, std::vector<Step>&& steps, bool training)
    : TensorDictModule(flow.required.list(), flow.written.list(), flow.optional.list()), steps_(std::move(steps)) {
  Module::train(training);  // before the steps are registered, so that they keep their own modes
  std::unordered_set<std::string> names;
  std::unordered_set<const TensorDictModule*> registered;
  for (Step& step : steps_) {
    if (step.name.empty()) step.name = std::to_string(names.size());
    if (step.name.find('.') != std::string::npos) {
      fail<KeyError>("SequentialTensorDict: the step name ", detail::quote(step.name), " contains a dot");
    }
    if (!names.insert(step.name).second) {
      fail<KeyError>("SequentialTensorDict: two steps are named ", detail::quote(step.name));
    }
    if (registered.insert(step.module.get()).second) register_module(step.name, step.module);
  }
}

bool SequentialTensorDict::pure() const {
  return std::ranges::all_of(steps_, [](const Step& step) { return step.module->pure(); });
}

void SequentialTensorDict::compute(TensorDict& td) {
  for (const Step& step : steps_) detail::ModuleAccess::run(*step.module, td, &step.name);
}

ModulePtr SequentialTensorDict::rebuild(Cloner& cloner) const {
  std::vector<Step> steps = steps_;
  for (Step& step : steps) step.module = cloner(step.module);
  return std::make_shared<SequentialTensorDict>(std::move(steps));
}

std::shared_ptr<SequentialTensorDict> SequentialTensorDict::select_subsequence(const Keys& out_keys) const {
  const KeySet written(this->out_keys());
  for (const Key& key : out_keys) {
    if (!written.overlaps(key)) {
      fail<KeyError>("select_subsequence: no step writes ", detail::quote_key(key),
                     detail::suggest(key.str(), detail::dotted_names(this->out_keys())));
    }
  }
  return Selection{KeySet(out_keys)}.prune(*this);
}

}  // namespace tensordict
