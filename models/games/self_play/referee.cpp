#include <tensordict/core/index/row_kernel.h>
#include <tensordict/models/arena.h>
#include <tensordict/models/config/support/raw.h>
#include <tensordict/models/games/search/plain_rules.h>
#include <tensordict/models/games/self_play/referee.h>

#include <ATen/ATen.h>

namespace tensordict {
namespace detail {
namespace {

constexpr const char* kStates = "the game's states";

template <class Weight>
int64_t draw_place(const Weight* weights, int64_t count, double uniform) {
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += weights[i];
  double left = uniform * sum;
  int64_t chosen = 0;
  for (int64_t i = 0; i < count && left >= 0; ++i) {
    chosen = weights[i] > 0 ? i : chosen;
    left -= weights[i];
  }
  return chosen;
}

/// `Referee::roll_out` without tensors.
at::Tensor roll_out_bytes(const PlainGame& game, const TensorDict& states, const std::optional<at::Generator>& dice) {
  PlainRules rules(game);
  const at::Tensor bytes = rules.bytes_in(states);
  const at::Tensor returns = at::zeros({states.size(0), rules.players()}, at::kFloat);
  std::vector<std::byte> now(rules.size());
  std::vector<std::byte> next(rules.size());
  std::vector<float> reward(rules.players());
  auto* sum = returns.data_ptr<float>();
  for (int64_t i = 0; i < states.size(0); ++i, sum += rules.players()) {
    std::copy_n(bytes_of(bytes) + i * rules.size(), rules.size(), now.begin());
    double weight = 1;
    for (int64_t moves = 0, throws = 0; const std::optional<int64_t> player = rules.look(now.data()); now.swap(next)) {
      const bool is_chance = *player == TurnBasedGame::kChance;
      throws = is_chance ? throws + 1 : 0;
      if (!is_chance && moves++ > 0) weight *= game.discount();
      if (std::max(moves, throws) > kLongestGame) fail_endless();
      const int64_t action = is_chance ? draw_place(rules.chance(), rules.actions(), draw_uniform(dice))
                                       : draw_place(rules.legal(), rules.actions(), draw_uniform(dice));
      rules.play(now.data(), action, next.data(), reward.data());
      for (int64_t p = 0; p < rules.players(); ++p) sum[p] += static_cast<float>(weight) * reward[p];
    }
  }
  return returns;
}

/// `states` with the rewards of `before` added to its own.
TensorDict with_rewards_of(const TensorDict& states, const TensorDict& before) {
  return states.copy().set("reward", states.get("reward") + before.get("reward"));
}

}  // namespace

void fail_endless() { fail<Error>("the game has no end: it is still going after ", kLongestGame, " moves"); }

at::Tensor draw_places(const at::Tensor& weights, at::Generator& generator) {
  const std::optional<at::Generator> dice = generator;
  const at::Tensor numbers = readable(weights, at::kDouble);
  const at::Tensor places = allocate({numbers.size(0)}, at::kLong);
  const auto* row = numbers.const_data_ptr<double>();
  for (int64_t& place : std::span(places.data_ptr<int64_t>(), places.numel())) {
    place = draw_place(std::exchange(row, row + numbers.size(1)), numbers.size(1), draw_uniform(dice));
  }
  return places;
}

at::Tensor checked_actions(const at::Tensor& actions, int64_t count) {
  if (!actions.defined() || actions.sizes() != at::IntArrayRef(count) || actions.scalar_type() != at::kLong) {
    fail<ShapeError>("a player must give an int64 action for each of the ", count, " states, and gave ",
                     actions.defined() ? c10::str(actions.scalar_type(), " ", actions.sizes()) : "none");
  }
  return readable(actions, at::kLong);
}

Referee::Referee(const TurnBasedGame& game, const TensorDict& sample, at::Generator& generator)
    : game_(game), reader_(game, sample, kStates), generator_(generator) {}

Turns Referee::read(const TensorDict& states) const { return reader_.read(states, states.size(0), kStates); }

TensorDict Referee::step(const TensorDict& states, const at::Tensor& actions) const {
  const TensorDict next = game_.step(states, actions);
  reader_.read(next, states.size(0), "the states from Game::step");
  return next;
}

TensorDict Referee::advance(const TensorDict& states, const at::Tensor& actions) const {
  const int64_t count = states.size(0);
  const at::Tensor moves = checked_actions(actions, count);
  const at::Tensor legal = read(states).legal;
  const auto* move = moves.const_data_ptr<int64_t>();
  const auto* allowed = legal.const_data_ptr<bool>();
  for (int64_t i = 0; i < count; ++i, allowed += reader_.actions()) {
    if (move[i] < 0 || move[i] >= reader_.actions() || !allowed[move[i]]) {
      fail<IndexError>("a player chose action ", move[i], ", which is not legal in state ", i);
    }
  }
  return throw_dice(step(states, moves));
}

TensorDict Referee::throw_dice(TensorDict states) const {
  for (int64_t throws = 0;; ++throws) {
    const Turns turns = read(states);
    if (!turns.chance.defined()) return states;
    if (throws == kLongestGame) fail_endless();
    if (throws == 0) states = states.clone();
    const at::Tensor rows = places_of((turns.player == TurnBasedGame::kChance) & turns.legal.any(1));
    const TensorDict before = states.index({rows});
    const at::Tensor outcomes = draw_places(turns.chance.index_select(0, rows), generator_);
    states.index_put_({rows}, with_rewards_of(step(before, outcomes), before));
  }
}

TensorDict Referee::openings(const at::Tensor& lengths) const {
  const TensorDict first = game_.start(lengths.size(0));
  reader_.read(first, lengths.size(0), "the states from TurnBasedGame::start");
  TensorDict states = throw_dice(first).clone();
  if (!read(states).legal.any(1).all().item<bool>()) fail<Error>("the game is over before its first move");
  for (int64_t move = 0, most = lengths.max().item<int64_t>(); move < most; ++move) {
    const at::Tensor rows = places_of(lengths > move);
    const TensorDict before = states.index({rows});
    const TensorDict after = with_rewards_of(advance(before, draw_places(before.get("legal"), generator_)), before);
    const at::Tensor going = places_of(read(after).legal.any(1));
    states.index_put_({rows.index_select(0, going)}, after.index({going}));
  }
  return states;
}

at::Tensor Referee::play_out(TensorDict states, const Choose& choose, double discount) const {
  const at::Tensor returns = at::zeros({states.size(0), reader_.players()}, at::kFloat);
  at::Tensor rows = at::arange(states.size(0), at::kLong);
  for (int64_t move = 0;; ++move) {
    const Turns turns = read(states);
    if (move > 0) returns.index_add_(0, rows, turns.reward, std::pow(discount, move - 1));
    const at::Tensor going = places_of(turns.legal.any(1));
    if (going.numel() == 0) return returns;
    if (move == kLongestGame) fail_endless();
    if (going.numel() < rows.numel()) {
      rows = rows.index_select(0, going);
      states = states.index({going});
    }
    states = advance(states, choose(states, rows));
  }
}

at::Tensor Referee::roll_out(const TensorDict& states) const {
  if (const auto* plain = dynamic_cast<const PlainGame*>(&game_)) return roll_out_bytes(*plain, states, generator_);
  const auto at_random = [&](const TensorDict& now, const at::Tensor&) {
    return draw_places(now.get("legal"), generator_);
  };
  return play_out(states, at_random, game_.discount());
}

}  // namespace detail

TensorDict advance(const TurnBasedGame& game, const TensorDict& states, const at::Tensor& actions,
                   at::Generator& generator) {
  const detail::Referee referee(game, states, generator);
  return actions.defined() ? referee.advance(states, actions) : referee.throw_dice(states);
}

}  // namespace tensordict
