#include <tensordict/tools/commands/model_arguments.h>

#include <iostream>

namespace tensordict::detail {

Command check_command() {
  struct Arguments : ModelArguments {
    bool dot = false;
  };
  const auto arguments = std::make_shared<Arguments>();
  return {"check", "Validate a config, and show each step's keys, shapes and parameters",
          "check configs/transformer_blocks.yaml --dot | dot -Tsvg > pipeline.svg",
          arguments->with_model("train.steps=100",
                                {{"--dot", &arguments->dot, "Print a Graphviz drawing of the key flow instead"}}),
          [arguments](const Registry& registry) {
            const Recipe::Outline outline = arguments->recipe(registry).check();
            std::cout << (arguments->dot ? outline.dot : outline.table);
          }};
}

}  // namespace tensordict::detail
