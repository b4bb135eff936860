#include <tensordict/models/recipe.h>
#include <tensordict/tools/commands/command.h>
#include <tensordict/tools/progress.h>
#include <tensordict/tools/samples.h>

#include <iostream>

namespace tensordict::detail {

Command check_command() {
  struct Arguments {
    std::string config;
    std::vector<std::string> overrides;
    bool dot = false;
  };
  const auto arguments = std::make_shared<Arguments>();
  return {"check",
          "Validate a config, and show each step's keys, shapes and parameters",
          "check configs/transformer_blocks.yaml --dot | dot -Tsvg > pipeline.svg",
          {{"config", &arguments->config, kAnyModel, true},
           {"overrides", &arguments->overrides, "Fields to set, such as train.steps=100"},
           {"--dot", &arguments->dot, "Print a Graphviz drawing of the key flow instead"}},
          [arguments](const Registry& registry) {
            const Recipe::Outline outline = Recipe(find_config(arguments->config),
                                                   {.overrides = arguments->overrides, .warn = log_warning}, registry)
                                                .check();
            std::cout << (arguments->dot ? outline.dot : outline.table);
          }};
}

}  // namespace tensordict::detail
