#pragma once

#include <tensordict/models/games/search/turns.h>

#include <cstring>
#include <optional>

namespace tensordict::detail {

/// Calls a game's `Rules` on the bytes of one state at a time, with cleared outputs and checked results.
/// One serves one thread.
class PlainRules {
 public:
  explicit PlainRules(const PlainGame& game);

  int64_t players() const { return game_->shape_.players; }
  int64_t actions() const { return game_->shape_.actions; }
  at::IntArrayRef board_shape() const { return game_->shape_.board; }
  /// The numbers in a board.
  int64_t features() const { return features_; }
  int64_t size() const { return static_cast<int64_t>(game_->size_); }
  int64_t alignment() const { return static_cast<int64_t>(game_->alignment_); }

  void play(const std::byte* from, int64_t action, std::byte* to, float* reward) const {
    const std::span rewards(reward, static_cast<std::size_t>(players()));
    std::ranges::fill(rewards, 0);
    game_->play_bytes(from, action, to, rewards);
    check_rewards(rewards, kSource);
  }

  void observe(const std::byte* state, float* board) const {
    std::fill_n(board, features_, 0);
    game_->observe_bytes(state, {board, static_cast<std::size_t>(features_)});
  }

  /// Whose turn it is; nothing in a final state. Sets `legal`, and `chance` if chance moves.
  std::optional<int64_t> look(const std::byte* state) {
    const std::span allowed(legal_.data(), legal_.size());
    std::ranges::fill(allowed, false);
    const int64_t player = named_player_ = game_->turn_bytes(state, allowed);
    if (!any_of(allowed)) return std::nullopt;
    check_player(player, players(), kSource);
    if (player == TurnBasedGame::kChance) look_at_chance(state);
    return player;
  }
  const bool* legal() const { return legal_.data(); }
  const float* chance() const { return chance_.data(); }

  /// The entry `state` of a batch, checked and aligned: uint8 [count, size].
  at::Tensor bytes_in(const TensorDict& states) const;
  /// The tensordict of such bytes, and of rewards [count, players].
  TensorDict describe(const at::Tensor& bytes, const at::Tensor& rewards);

 private:
  static constexpr const char* kSource = "Rules: the game's states";

  void look_at_chance(const std::byte* state);

  const PlainGame* game_;
  int64_t features_;
  c10::SmallVector<bool, 64> legal_;
  std::vector<float> chance_;
  int64_t named_player_ = 0;  // by the latest `look`, even in a final state
};

}  // namespace tensordict::detail
