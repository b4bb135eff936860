#pragma once

// Reads and checks what a game's states say about the turn, and throws the dice.

#include <tensordict/core/support/message.h>
#include <tensordict/models/games.h>

#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>
#include <cmath>
#include <mutex>

namespace tensordict::detail {

/// A game that has not ended after this many moves, or as many throws of dice in a row, is taken to have no end.
constexpr int64_t kLongestGame = 10'000;
constexpr int64_t kMostPlayers = 1024;

inline bool any_of(std::span<const bool> flags) { return std::ranges::find(flags, true) != flags.end(); }

/// A number from 0 up to 1, from `generator` or LibTorch's default one.
inline double draw_uniform(const std::optional<at::Generator>& generator) {
  auto* source = at::get_generator_or_default<at::CPUGeneratorImpl>(generator, at::detail::getDefaultCPUGenerator());
  const std::scoped_lock lock(source->mutex_);
  return source->random() * 0x1p-32;
}

/// The entries of a batch of states, checked, contiguous and on the CPU.
struct Turns {
  at::Tensor legal;     // bool [count, actions]
  at::Tensor reward;    // float32 [count, players], or [count]
  at::Tensor player{};  // int64 [count], of a TurnBasedGame
  at::Tensor chance{};  // float32 [count, actions], if chance moves in one of them
};

/// The checks of one game's states. `source` starts a message: "Search: the roots".
class TurnReader {
 public:
  /// Takes the number of actions from `sample`.
  TurnReader(const Game& game, const TensorDict& sample, const char* source);

  bool is_turn_based() const { return is_turn_based_; }
  /// 1 unless the game is a TurnBasedGame.
  int64_t players() const { return players_; }
  int64_t actions() const { return actions_; }

  Turns read(const TensorDict& states, int64_t count, const char* source) const;

 private:
  void read_players(const TensorDict& states, Turns& turns, const char* source) const;

  bool is_turn_based_ = false;
  int64_t players_ = 1;
  int64_t actions_;
};

inline void check_rewards(std::span<const float> rewards, const char* source) {
  for (const float reward : rewards) {
    if (!std::isfinite(reward)) fail<Error>(source, " have a \"reward\" that is not finite");
  }
}

/// Of a state that is not final.
inline void check_player(int64_t player, int64_t players, const char* source) {
  if (player >= TurnBasedGame::kChance && player < players) return;
  fail<IndexError>(source, " have the \"player\" ", player, ", which is neither kChance nor from 0 to ", players - 1);
}

void check_chance(std::span<const float> chance, std::span<const bool> legal, const char* source);

}  // namespace tensordict::detail
