#pragma once

#include <tensordict/models/games.h>
#include <tensordict/models/games/search/turns.h>

namespace tensordict::detail {

/// Moves a batch of games on from one player's turn to the next, and checks what the rules and the players give.
class Referee {
 public:
  /// Keeps both. `sample` is a batch of the game's states.
  Referee(const TurnBasedGame& game, const TensorDict& sample, at::Generator& generator);

  Turns read(const TensorDict& states) const;
  /// As `tensordict::advance`.
  TensorDict advance(const TensorDict& states, const at::Tensor& actions) const;
  TensorDict throw_dice(TensorDict states) const;
  /// A state after each of these numbers of random moves, less those that would end the game, with their rewards.
  TensorDict openings(const at::Tensor& lengths) const;

  /// Gives the actions in `states`, whose games are those `rows` of the batch that was started with.
  using Choose = std::function<at::Tensor(const TensorDict& states, const at::Tensor& rows)>;
  /// Plays to the end. Returns the sum of the rewards on the way, float32 [count, players].
  at::Tensor play_out(TensorDict states, const Choose& choose, double discount = 1) const;
  /// The same with random moves and the game's discount.
  at::Tensor roll_out(const TensorDict& states) const;

 private:
  TensorDict step(const TensorDict& states, const at::Tensor& actions) const;

  const TurnBasedGame& game_;
  TurnReader reader_;
  at::Generator& generator_;
};

/// For each row of [count, actions], a place in proportion to its weight, which may be a bool.
at::Tensor draw_places(const at::Tensor& weights, at::Generator& generator);

/// What a player gave, on the CPU. Throws ShapeError unless it is int64 [count].
at::Tensor checked_actions(const at::Tensor& actions, int64_t count);

/// The places where a bool [count] is true.
inline at::Tensor places_of(const at::Tensor& mask) { return mask.nonzero().squeeze(1); }

[[noreturn]] void fail_endless();

inline SearchOptions without_noise(SearchOptions options) {
  options.noise = options.gumbel_scale = 0;
  return options;
}

/// The game's `unit`, or else the size of the greatest return in some seeded games of random moves. Without it, a
/// search that has met no reward would take the faint values of an untrained network for great ones.
double unit_of(const TurnBasedGame& game);

/// The bytes of one row of a batch.
double bytes_of_row(const TensorDict& rows);

/// About how many bytes a search takes if each simulation adds a node.
double bytes_of_search(const TurnBasedGame& game, const TensorDict& sample, int64_t roots, int64_t simulations);

}  // namespace tensordict::detail
