#pragma once

#include <tensordict/models/registry.h>

namespace tensordict::detail {

void register_tree_data(Registry& registry);
void register_games(Registry& registry);
void register_self_play(Registry& registry);

}  // namespace tensordict::detail
