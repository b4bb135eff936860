#pragma once

// Learning a game by playing it, as in AlphaZero.

#include <tensordict/models/arena.h>
#include <tensordict/models/train.h>

namespace tensordict {

/// The `self_play` data section of a config; docs/reference.md explains each field.
struct SelfPlayOptions {
  int64_t games = 128;      ///< Played at once, on all ranks together. A round lasts until as many have ended.
  int64_t play_every = 50;  ///< Steps from one round to the next.
  int64_t simulations = 32;
  SearchOptions search{.noise = 0.25};
  double temperature = 1;    ///< PUCT draws a move in proportion to visits ^ (1 / temperature).
  int64_t random_moves = 0;  ///< A game starts after up to this many.
  double lambda = 1;         ///< Below 1, the search's values are mixed into the outcomes, as in TD(lambda).
  int64_t buffer = 20'000;   ///< The latest positions, which are trained on.
  bool symmetries = true;    ///< Whether each sampled position is turned by one of the game's.

  /// Evaluations log `score` and `elo` against it; by default `rollouts:100`. A game of one player logs its `return`.
  /// One that `perfect_player` can play also logs its `accuracy` against every line of perfect play.
  Player opponent{};
  int64_t test_games = 100;                   ///< 0 for no evaluation.
  std::optional<int64_t> test_simulations{};  ///< `simulations` unless given.
};

/// Plays rounds of games with `model`, and minimises `loss` on their positions. These have the
/// states' entries, the search's `policy`, `outcomes` [players], and the `outcome` of the player to move.
/// A null `loss` is the policy's cross-entropy plus the value's squared error.
/// Throws ConfigError for an option that is out of range, or a size that the memory cannot hold.
std::shared_ptr<Algorithm> make_self_play(const std::shared_ptr<const TurnBasedGame>& game, ModulePtr model,
                                          ModulePtr loss, const SelfPlayOptions& options, const TrainOptions& train);

}  // namespace tensordict
