#pragma once

#include <tensordict/models/registry.h>

namespace tensordict::detail {

/// Gives the data type `tree` its field `game`.
void register_game_trees(Registry& registry);
void register_games(Registry& registry);
void register_self_play(Registry& registry);

}  // namespace tensordict::detail
