#pragma once

#include <tensordict/models/registry.h>
#include <tensordict/models/rl/python/environments.h>

namespace tensordict::detail {

void register_python_environments(Registry& registry);

/// Throws an OptionError.
void check_python_options(const rl::PythonOptions& options);

}  // namespace tensordict::detail
