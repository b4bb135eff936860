#pragma once

// Games for tests of search, the arena and self-play.

#include <tensordict/models/games.h>
#include <tensordict/nn/make_module.h>

#include <ATen/CPUGeneratorImpl.h>

#include "support/errors.h"

namespace tensordict::testing {

/// A game written out in full. Its state, and the one number of its board, is the index of a place.
class TabledGame : public Rules<int32_t> {
 public:
  struct Place {
    int64_t player = 0;
    std::vector<int32_t> next{};  // for the first actions; the others are not legal
    std::vector<float> reward{};
    std::vector<float> chance{};
  };

  TabledGame(int64_t players, int64_t actions, std::vector<Place> table, double discount = 1)
      : Rules({.players = players, .actions = actions, .board = {1}}), places(std::move(table)), discount_(discount) {}

  int32_t first() const override { return 0; }
  int64_t player(const int32_t& place) const override { return places[place].player; }
  void legal(const int32_t& place, std::span<bool> allowed) const override {
    std::fill_n(allowed.begin(), places[place].next.size(), true);
  }
  void play(int32_t& place, int64_t action, std::span<float> reward) const override {
    place = places[place].next[action];
    std::ranges::copy(places[place].reward, reward.begin());
  }
  void observe(const int32_t& place, std::span<float> board) const override { board[0] = static_cast<float>(place); }
  void chance(const int32_t& place, std::span<float> probabilities) const override {
    std::ranges::copy(places[place].chance, probabilities.begin());
  }
  double discount() const override { return discount_; }

  std::vector<Place> places;

 private:
  double discount_;
};

/// Another game, seen only through its tensordicts. `edit` may change those that `step` gives.
class ByTensors : public TurnBasedGame {
 public:
  explicit ByTensors(std::shared_ptr<const TurnBasedGame> game, std::function<void(TensorDict&)> edit = {})
      : game_(std::move(game)), edit_(std::move(edit)) {}

  int64_t players() const override { return game_->players(); }
  double discount() const override { return game_->discount(); }
  TensorDict start(int64_t count) const override { return game_->start(count); }
  TensorDict step(const TensorDict& states, const at::Tensor& actions) const override {
    TensorDict next = game_->step(states, actions);
    if (edit_) edit_(next);
    return next;
  }

 private:
  std::shared_ptr<const TurnBasedGame> game_;
  std::function<void(TensorDict&)> edit_;
};

/// Prefers no action, and gives each player this value.
inline ModulePtr blank_network(int64_t players, float value = 0) {
  return make_module(
      [=](const at::Tensor& legal) {
        return std::pair(at::zeros(legal.sizes()), at::full({legal.size(0), players}, value));
      },
      {"legal"}, {"logits", "value"});
}

inline at::Generator seeded(std::uint64_t seed) { return at::detail::createCPUGenerator(seed); }

}  // namespace tensordict::testing
