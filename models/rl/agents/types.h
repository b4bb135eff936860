#pragma once

#include <tensordict/models/registry.h>

namespace tensordict::detail {

void register_agents(Registry& registry);

}  // namespace tensordict::detail
