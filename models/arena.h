#pragma once

// Players of a `TurnBasedGame`, and matches between them.

#include <tensordict/models/games.h>
#include <tensordict/models/model.h>

namespace tensordict {

/// Gives a legal action, int64 [count], for each of a batch of states in which a player is to move.
using Player = std::function<at::Tensor(const TensorDict& states, at::Generator& generator)>;

/// Throws ConfigError if the memory cannot hold a node for each simulation from each of `states`. The players that
/// search ask this before each move.
void check_search_fits(const TurnBasedGame& game, const TensorDict& states, int64_t simulations);

/// Takes each legal action equally often.
Player random_player();
/// Searches without a network: each simulation values its leaf by one game of random moves.
Player rollout_player(std::shared_ptr<const TurnBasedGame> game, int64_t simulations);
/// Takes each optimal action equally often. Throws ConfigError unless the game is k in a row with up to 200,000
/// positions.
Player perfect_player(const TurnBasedGame& game);
/// Searches with `network`, or with 0 simulations takes its likeliest action. It plays by the weights as they
/// are at each move.
Player search_player(std::shared_ptr<const TurnBasedGame> game, ModulePtr network, int64_t simulations,
                     const SearchOptions& options = {});
/// The player that is called `random`, `perfect` or `rollouts:N`, and an empty function for any other name.
/// Throws ConfigError if N is no count.
Player named_player(std::shared_ptr<const TurnBasedGame> game, const std::string& name);

/// Plays an action in each state, and then throws the dice until a player is to move or the game is over.
/// The result's `reward` is that of all those steps. Without `actions`, only the dice are thrown.
TensorDict advance(const TurnBasedGame& game, const TensorDict& states, const at::Tensor& actions,
                   at::Generator& generator);

struct ArenaOptions {
  int64_t games = 100;
  /// Games start after this many random moves, so that they differ. Each opening is played from every seat.
  int64_t random_moves = 2;
  std::uint64_t seed = 0;
};

/// How the first of two players has done.
struct ArenaResult {
  /// With the ends of its 95% interval.
  struct Estimate {
    double value = 0, low = 0, high = 0;
  };

  int64_t wins = 0, draws = 0, losses = 0;  ///< A draw is a shared first place.
  /// The mean over games and rivals of 1 for a greater sum of rewards, 1/2 for an equal one and 0 for a smaller.
  Estimate score{};
  /// The lead in rating that gives that score. A clean sweep counts as if one of the games were drawn, and one end of
  /// its interval is infinite.
  Estimate elo{};
};

/// Plays all games at once. `first` takes each seat in turn, and `second` all the others.
/// Throws ConfigError for a game of one player, and Error for an illegal action or a game that has no end.
ArenaResult play_arena(const TurnBasedGame& game, const Player& first, const Player& second,
                       const ArenaOptions& options = {});

/// A game, and the fields that made it, as one line.
struct NamedGame {
  std::shared_ptr<const TurnBasedGame> game;
  std::string rules;
};

/// The game of a type's name, such as `othello`, or of a section in YAML, such as `{type: pig, players: 3}`.
NamedGame open_game(const std::string& text, const Registry& registry = Registry::builtin());

/// A model that was made for self-play, with what its `data` section says.
struct GameAgent {
  std::shared_ptr<const TurnBasedGame> game;
  std::string rules;  ///< The fields of `data.game`, as one line.
  Model model;
  SearchOptions search;  ///< As in training, but without noise.
};

/// Takes the paths that `open_model` does. Throws ConfigError unless `data.type` is `self_play`.
GameAgent open_game_agent(const std::filesystem::path& path, const OpenOptions& options = {},
                          const Registry& registry = Registry::builtin());

}  // namespace tensordict
