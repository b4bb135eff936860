#pragma once

// Who plays which game, for `arena` and `play`.

#include <tensordict/models/arena.h>

namespace tensordict::detail {

constexpr const char* kAnyPlayer =
    "A run of self-play, random, perfect, or rollouts:N for a search with N random games a move";
constexpr const char* kAnyGame =
    "A name such as othello, a section such as '{type: pig, players: 3}', a config or a run (default: the first run's)";

/// Whether `text` is a section, or the name of a game that is no file's or sample's too.
bool is_game_name(const std::string& text, const Registry& registry);

struct Lineup {
  NamedGame host;
  std::vector<std::optional<GameAgent>> agents;  // nothing for a player that `named_player` makes
};

/// `game` may be empty if a player is a run. Throws ConfigError for a run whose states do not fit the game.
Lineup line_up(const std::string& game, const std::vector<std::string>& players, const Registry& registry);

}  // namespace tensordict::detail
