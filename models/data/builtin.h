#pragma once

#include <tensordict/models/registry.h>

namespace tensordict::detail {

void register_data(Registry& registry);

}  // namespace tensordict::detail
