#pragma once

#include <tensordict/models/registry.h>

namespace tensordict::detail {

void register_supervised(Registry& registry);

}  // namespace tensordict::detail
