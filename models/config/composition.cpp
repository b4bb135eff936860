// The types that arrange other modules.

#include <tensordict/core/support/message.h>
#include <tensordict/models/builtin.h>
#include <tensordict/models/config/builder.h>
#include <tensordict/nn/sequential.h>
#include <tensordict/nn/support/discard.h>

#include <set>

namespace tensordict::detail {
namespace {

/// Runs a module under other keys, which stand for its own in order.
class Shared : public TensorDictModule {
 public:
  Shared(ModulePtr module, Keys in_keys, Keys targets)
      : TensorDictModule(std::move(in_keys), without_discards(targets), module->optional_keys()),
        module_(register_module("module", std::move(module))),
        sources_(without_discards(module_->out_keys())),
        targets_(std::move(targets)) {}

 private:
  void compute(TensorDict& td) override {
    TensorDict own = td.empty();
    for (const Key& key : optional_keys()) {
      if (td.contains(key)) own.set(key, td[key]);
    }
    for (std::size_t i = 0; i < in_keys().size(); ++i) own.set(module_->in_keys()[i], td[in_keys()[i]]);
    module_->forward(own);
    for (std::size_t i = 0; i < targets_.size(); ++i) {
      if (!discards(targets_[i])) td.set(targets_[i], own[sources_[i]]);
    }
  }

  ModulePtr module_;
  Keys sources_;
  Keys targets_;
};

ModulePtr make_shared_step(const ModuleConfig& config) {
  ModulePtr module = Builder::of(config).find(config.child("module"));
  const Keys own_outputs = without_discards(module->out_keys());
  const Keys in_keys = config.in_keys(module->in_keys());
  const Keys out_keys = config.out_keys(own_outputs);
  const auto check_count = [&](const std::string& field, const Keys& given, const Keys& own) {
    if (given.size() == own.size()) return;
    config.fail(field,
                c10::str("expected one key for each of ", list_names(dotted_names(own)), ", got ", given.size()));
  };
  check_count("in_keys", in_keys, module->in_keys());
  check_count("out_keys", out_keys, own_outputs);
  if (in_keys == module->in_keys() && out_keys == own_outputs) return module;
  return make_cloneable<Shared>(module, in_keys, out_keys);
}

ModulePtr make_sequential(const ModuleConfig& config) {
  std::vector<SequentialTensorDict::Step> steps;
  std::set<std::string> names;
  for (const Config& section : config.child("modules").elements()) {
    auto name = section.get<std::string>("name", std::to_string(steps.size()));
    if (!names.insert(name).second) {
      section.fail("name", c10::str("another step is named ", quote(name),
                                    "; to use its weights again, write {type: shared, module: ", name, "}"));
    }
    steps.emplace_back(std::move(name), config.build(section));
  }
  if (steps.empty()) config.fail("modules", "expected at least one module");
  return std::make_shared<SequentialTensorDict>(std::move(steps));
}

}  // namespace

void register_composition(Registry& registry) {
  registry.add_module("sequential", make_sequential).add_module("shared", make_shared_step);
}

}  // namespace tensordict::detail
