// The types that arrange other modules.

#include <tensordict/core/support/message.h>
#include <tensordict/models/config/pipeline/builder.h>
#include <tensordict/models/config/pipeline/rekeyed.h>
#include <tensordict/models/modules/builtin.h>
#include <tensordict/nn/sequential.h>
#include <tensordict/nn/support/discard.h>

#include <set>

namespace tensordict::detail {
namespace {

ModulePtr make_shared_step(const ModuleConfig& config) {
  const ModulePtr module = Builder::of(config).find(config.child("module"));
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
  return with_keys(module, in_keys, out_keys);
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
