#include <tensordict/models/recipe.h>
#include <tensordict/tools/commands/command.h>

#include <iostream>

namespace tensordict::detail {

Command reference_command() {
  const auto type = std::make_shared<std::string>();
  return {"reference",
          "Print the types that a config can name, with their fields",
          "reference transformer",
          {{"type", type.get(), "One type, or the section optimizer or train; all unless given"}},
          [type](const Registry& registry) { std::cout << config_reference(registry, *type); }};
}

}  // namespace tensordict::detail
