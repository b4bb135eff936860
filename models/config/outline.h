#pragma once

// Shows an assembled pipeline to people.

#include <tensordict/models/config/assemble.h>

namespace tensordict::detail {

/// A table with each step's keys, shapes and parameter count.
std::string outline_table(const Assembly& assembly);

/// A Graphviz drawing of which step hands which key to which.
std::string outline_dot(const Assembly& assembly);

}  // namespace tensordict::detail
