#pragma once

// Shows an assembled pipeline to people.

#include <tensordict/models/config/pipeline/steps.h>

namespace tensordict::detail {

/// A table with each step's keys, shapes and parameter count. The first step is the model.
std::string outline_table(std::span<const BuiltStep> steps);

/// A Graphviz drawing of which step hands which key to which.
std::string outline_dot(const Specs& inputs, std::span<const BuiltStep> steps);

}  // namespace tensordict::detail
