#pragma once

#include <tensordict/models/games.h>

namespace tensordict::detail {

Fields pig_fields(PigOptions& o);
/// Those that a config can give.
Fields search_fields(SearchOptions& o);

void register_games(Registry& registry);
/// Gives the data type `tree` its field `game`.
void register_game_trees(Registry& registry);
void register_self_play(Registry& registry);

}  // namespace tensordict::detail
