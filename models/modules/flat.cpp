#include <tensordict/models/modules/flat.h>
#include <tensordict/nn/sequential.h>

namespace tensordict::detail {

std::vector<ModulePtr> flat_steps(const ModulePtr& module) {
  const auto* sequence = dynamic_cast<const SequentialTensorDict*>(module.get());
  if (sequence == nullptr) return {module};
  std::vector<ModulePtr> steps;
  for (const SequentialTensorDict::Step& step : sequence->steps()) {
    std::ranges::move(flat_steps(step.module), std::back_inserter(steps));
  }
  return steps;
}

ModulePtr part_that_writes(const ModulePtr& module, const Keys& keys) {
  const auto* sequence = dynamic_cast<const SequentialTensorDict*>(module.get());
  return sequence != nullptr ? sequence->select_subsequence(keys)
                             : SequentialTensorDict(module).select_subsequence(keys);
}

Keys keys_read_by(const TensorDictModule& module) {
  Keys keys = module.in_keys();
  keys.insert(keys.end(), module.optional_keys().begin(), module.optional_keys().end());
  return keys;
}

}  // namespace tensordict::detail
