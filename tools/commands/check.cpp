#include <tensordict/models/config/document.h>
#include <tensordict/models/config/outline.h>
#include <tensordict/models/train/settings.h>
#include <tensordict/tools/commands/command.h>
#include <tensordict/tools/samples.h>

#include <spdlog/spdlog.h>

#include <iostream>

namespace tensordict::detail {
namespace {

struct CheckArguments {
  std::string config;
  std::vector<std::string> overrides;
  bool dot = false;
};

void check(const CheckArguments& arguments, const Registry& registry) {
  const std::filesystem::path source = find_config(arguments.config);
  const std::filesystem::path file = config_file(source);
  const Config root = load_config(file, arguments.overrides);
  if (root.has("train") || root.has("optimizer")) read_settings(root);
  // A run is of use without the data that it was trained on.
  const Assembly assembly = assemble(root, registry, file == source ? Purpose::Checking : Purpose::Inference);
  if (!assembly.left_out.empty()) spdlog::warn("The data and the loss were not checked: {}", assembly.left_out);
  std::cout << (arguments.dot ? outline_dot(assembly) : outline_table(assembly));
}

}  // namespace

Command check_command() {
  const auto arguments = std::make_shared<CheckArguments>();
  return {"check",
          "Validate a config, and show each step's keys, shapes and parameters",
          "check configs/transformer_blocks.yaml --dot | dot -Tsvg > pipeline.svg",
          {{"config", &arguments->config, "A YAML config or a run folder", true},
           {"overrides", &arguments->overrides, "Fields to set, such as train.steps=100"},
           {"--dot", &arguments->dot, "Print a Graphviz drawing of the key flow instead"}},
          [arguments](const Registry& registry) { check(*arguments, registry); }};
}

}  // namespace tensordict::detail
