// The types that arrange other modules.

#include <tensordict/core/support/message.h>
#include <tensordict/models/config/pipeline/builder.h>
#include <tensordict/models/config/pipeline/rekeyed.h>
#include <tensordict/models/modules/builtin.h>
#include <tensordict/nn/ensemble.h>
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

Field copies_field(int64_t& copies) {
  return Field("copies", copies, "How many members each of them makes, with weights of their own.").within(1, 1000);
}

ModulePtr make_ensemble(const ModuleConfig& config) {
  int64_t copies = 1;
  read_fields(config, {copies_field(copies)});
  Builder& builder = Builder::of(config);
  const Specs before = builder.specs();
  std::vector<ModulePtr> members;
  for (const Config& section : config.child("modules").elements()) {
    for (int64_t i = 0; i < copies; ++i) {
      builder.set_specs(before);
      members.push_back(builder.build(section, Role::Module, std::to_string(members.size())));
    }
  }
  if (members.empty()) config.fail("modules", "expected at least one module");
  return std::make_shared<Ensemble>(std::move(members), config.out_keys({}));
}

}  // namespace

void register_composition(Registry& registry) {
  registry.add_module("sequential", make_sequential,
                      {"Runs modules in order; each sees what the earlier ones wrote. Its keys follow from theirs.",
                       {Field("modules", "A list of modules.").required()},
                       R"(inputs: {hidden: {shape: [8]}}
model:
  type: sequential
  repeat: 4
  modules:
    - {type: linear, in_keys: [hidden], out_features: 8}
    - {type: tanh, in_keys: [hidden]})"});
  registry.add_module("shared", make_shared_step,
                      {"Runs an earlier module again, with the same weights. They are stored once, under their first "
                       "name. `in_keys` and `out_keys` are the module's own unless given: one key for each of its own, "
                       "in order. `_` discards an output.",
                       {Field("module",
                              "The earlier module's `name`. The latest of that name is taken; `encoder.norm` picks the "
                              "one inside `encoder`.")
                            .required()},
                       R"(inputs: {obs: {shape: [4]}, next.obs: {shape: [4]}}
model:
  type: sequential
  modules:
    - {type: linear, name: critic, in_keys: [obs], out_keys: [value], out_features: 1}
    - {type: shared, module: critic, in_keys: [next.obs], out_keys: [next.value]})"});
  int64_t copies = 1;
  registry.add_module("ensemble", make_ensemble,
                      {"Runs each member on the same entries, and stacks what they write: shape `[1]` becomes "
                       "`[members, 1]`. `out_keys` are those that all members write, unless given.",
                       {Field("modules", "A list of modules.").required(), copies_field(copies)},
                       R"(inputs: {obs: {shape: [4]}}
model:
  type: ensemble
  copies: 5
  modules:
    - {type: mlp, in_keys: [obs], out_keys: [value], hidden: [64, 64], out_features: 1})"});
}

}  // namespace tensordict::detail
