#pragma once

#include <tensordict/models/self_play.h>

namespace tensordict::detail {

/// A full batch of games under way, in which one that ends is replaced at once.
///
/// Every rank holds all of them, and searches its share. So the leader's checkpoint is the whole state.
class RunningGames {
 public:
  RunningGames(std::shared_ptr<const TurnBasedGame> game, SelfPlayOptions options);

  /// No rows, with the entries of a position.
  TensorDict example() const;

  struct Round {
    TensorDict positions;  // of the games that have ended
    int64_t games;
  };
  /// Plays until `options.games` more have ended, or throws and changes nothing.
  Round play(TensorDictModule& network, at::Device device, TrainStep& step);

  TensorDict state() const;
  void load_state(const TensorDict& state);

 private:
  /// What a position keeps of its state.
  TensorDict kept_entries(const TensorDict& states) const;
  /// The search's `policy`, `action` and `value` [players] in every state.
  TensorDict search(const TensorDict& states, TensorDictModule& network, at::Device device, TrainStep& step) const;
  /// Takes the turns of the games that have ended out of `turns`, and gives them their outcomes.
  TensorDict close(TensorDict& turns) const;

  std::shared_ptr<const TurnBasedGame> game_;
  SelfPlayOptions options_;
  TensorDict states_;  // [games], or [0] before the first round
  // Oldest first: `position`, the search's `value`, the move's `reward`, its `game`, and whether it was the `last`.
  TensorDict turns_;
};

}  // namespace tensordict::detail
