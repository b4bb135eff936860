#include <tensordict/core/support/message.h>
#include <tensordict/nn/sequential.h>

#include <algorithm>
#include <ranges>
#include <unordered_set>

namespace tensordict {
namespace {

using detail::fail;
using Step = SequentialTensorDict::Step;

/// Whether `key` is one of `keys`, or lies inside one.
bool covers(const Keys& keys, const Key& key) {
  return std::ranges::any_of(keys, [&](const Key& other) { return key.starts_with(other); });
}

bool overlaps(const Keys& keys, const Key& key) {
  return covers(keys, key) || std::ranges::any_of(keys, [&](const Key& other) { return other.starts_with(key); });
}

void add_once(Keys& keys, const Key& key) {
  if (std::ranges::count(keys, key) == 0) keys.push_back(key);
}

/// Walks backwards. `needed` holds the keys wanted after the steps, and is left holding those wanted before them.
std::shared_ptr<SequentialTensorDict> prune(const std::vector<Step>& steps, Keys& needed) {
  std::vector<Step> kept;
  for (const Step& step : std::views::reverse(steps)) {
    const TensorDictModule& module = *step.module;
    if (std::ranges::none_of(module.out_keys(), [&](const Key& key) { return overlaps(needed, key); })) continue;
    if (const auto* nested = dynamic_cast<const SequentialTensorDict*>(&module)) {
      kept.emplace_back(step.name, prune(nested->steps(), needed));
      continue;
    }
    kept.push_back(step);
    std::erase_if(needed, [&](const Key& key) { return covers(module.out_keys(), key); });
    for (const Key& key : module.in_keys()) add_once(needed, key);
    for (const Key& key : module.optional_keys()) add_once(needed, key);
  }
  std::ranges::reverse(kept);
  return std::make_shared<SequentialTensorDict>(std::move(kept));
}

}  // namespace

struct SequentialTensorDict::Flow {
  explicit Flow(const std::vector<Step>& steps) {
    for (const Step& step : steps) {
      if (!step.module) fail<TypeError>("SequentialTensorDict: step ", &step - steps.data(), " is null");
      for (const Key& key : step.module->in_keys()) {
        // Where earlier steps wrote part of a nested input, the rest of it may or may not be there.
        if (!covers(written, key)) add_once(overlaps(written, key) ? optional : required, key);
      }
      for (const Key& key : step.module->optional_keys()) {
        if (!covers(written, key)) add_once(optional, key);
      }
      for (const Key& key : step.module->out_keys()) {
        if (covers(written, key)) continue;
        std::erase_if(written, [&](const Key& earlier) { return earlier.starts_with(key); });
        written.push_back(key);
      }
    }
    std::erase_if(optional, [&](const Key& key) { return covers(required, key); });
  }

  Keys required;
  Keys optional;
  Keys written;
};

SequentialTensorDict::SequentialTensorDict(std::vector<Step> steps)
    : SequentialTensorDict(Flow(steps), std::move(steps)) {}

SequentialTensorDict::SequentialTensorDict(Flow flow, std::vector<Step>&& steps)
    : TensorDictModule(std::move(flow.required), std::move(flow.written), std::move(flow.optional)),
      steps_(std::move(steps)) {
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

void SequentialTensorDict::compute(TensorDict& td) {
  for (const Step& step : steps_) detail::ModuleAccess::run(*step.module, td, &step.name);
}

ModulePtr SequentialTensorDict::rebuild(Cloner& cloner) const {
  std::vector<Step> steps = steps_;
  for (Step& step : steps) step.module = cloner(step.module);
  return std::make_shared<SequentialTensorDict>(std::move(steps));
}

std::shared_ptr<SequentialTensorDict> SequentialTensorDict::select_subsequence(const Keys& out_keys) const {
  for (const Key& key : out_keys) {
    if (!overlaps(this->out_keys(), key)) {
      fail<KeyError>("select_subsequence: no step writes ", detail::quote_key(key),
                     detail::suggest(key.str(), detail::dotted_names(this->out_keys())));
    }
  }
  Keys needed = out_keys;
  return prune(steps_, needed);
}

}  // namespace tensordict
