#include <tensordict/models/modules/flat.h>
#include <tensordict/nn/support/key_set.h>
#include <tensordict/nn/support/module_access.h>

namespace tensordict::detail {
namespace {

class Narrowed final : public TensorDictModule {
 public:
  Narrowed(const ModulePtr& module, const Keys& outputs)
      : TensorDictModule(module->in_keys(), outputs, module->optional_keys()),
        module_(register_module("module", module)) {}
  bool pure() const override { return module_->pure(); }

 private:
  std::string label() const override { return ModuleAccess::label(*module_); }
  void compute(TensorDict& td) override { td.update(module_->forward(td.copy()).select(out_keys())); }

  ModulePtr module_;
};

}  // namespace

std::vector<ModulePtr> flat_steps(const ModulePtr& module) {
  const auto* sequence = dynamic_cast<const SequentialTensorDict*>(module.get());
  if (sequence == nullptr) return {module};
  std::vector<ModulePtr> steps;
  for (const SequentialTensorDict::Step& step : sequence->steps()) {
    std::ranges::move(flat_steps(step.module), std::back_inserter(steps));
  }
  return steps;
}

std::vector<SequentialTensorDict::Step> named_steps(const ModulePtr& module, const std::string& name) {
  const auto* sequence = dynamic_cast<const SequentialTensorDict*>(module.get());
  if (sequence == nullptr) return {{name, module}};
  std::vector<SequentialTensorDict::Step> steps;
  for (const SequentialTensorDict::Step& step : sequence->steps()) {
    for (const auto& [path, inner] : named_steps(step.module, "")) {
      steps.emplace_back(path.empty() ? step.name : step.name + "/" + path, inner);
    }
  }
  return steps;
}

ModulePtr part_that_writes(const ModulePtr& module, const Keys& keys) {
  const auto* sequence = dynamic_cast<const SequentialTensorDict*>(module.get());
  return sequence != nullptr ? sequence->select_subsequence(keys)
                             : SequentialTensorDict(module).select_subsequence(keys);
}

ModulePtr with_outputs(const ModulePtr& module, const Keys& outputs) {
  KeySet distinct;
  for (const Key& key : outputs) {
    if (distinct.covers(key)) continue;
    distinct.remove(key);
    distinct.add(key);
  }
  return std::make_shared<Narrowed>(module, distinct.list());
}

ModulePtr chain(const std::vector<SequentialTensorDict::Step>& steps, const Keys& outputs) {
  KeySet needed(outputs);
  std::vector<SequentialTensorDict::Step> joined;
  for (auto end = steps.end(); end != steps.begin();) {
    auto first = end - 1;
    while (first != steps.begin() && first->module->pure() && (first - 1)->module->pure()) --first;
    ModulePtr module = first->module;
    if (module->pure()) {
      module = std::make_shared<SequentialTensorDict>(std::vector(first, end));
      Keys written = module->out_keys();
      std::erase_if(written, [&](const Key& key) { return !needed.overlaps(key); });
      module = with_outputs(module, written);
    }
    for (const Key& key : keys_read_by(*module)) needed.add(key);
    // Messages leave out a name that starts with a slash.
    joined.emplace(joined.begin(), module->pure() ? c10::str('/', first - steps.begin()) : first->name, module);
    end = first;
  }
  return std::make_shared<SequentialTensorDict>(std::move(joined));
}

Keys keys_read_by(const TensorDictModule& module) {
  Keys keys = module.in_keys();
  keys.insert(keys.end(), module.optional_keys().begin(), module.optional_keys().end());
  return keys;
}

}  // namespace tensordict::detail
