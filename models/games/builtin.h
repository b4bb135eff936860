#pragma once

#include <tensordict/models/games.h>

namespace tensordict::detail {

Fields pig_fields(PigOptions& o);
/// Those that a config can give.
Fields search_fields(SearchOptions& o);

void register_games(Registry& registry);
/// The data type `tree`, of a file or of a game.
void register_game_trees(Registry& registry);
void register_self_play(Registry& registry);

}  // namespace tensordict::detail
