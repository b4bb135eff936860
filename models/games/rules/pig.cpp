// Pig, a game of one die in which a turn lasts for as long as the player dares.

#include <tensordict/models/games/builtin.h>

#include <algorithm>
#include <array>

namespace tensordict {
namespace {

constexpr int64_t kMostPigPlayers = 8;

struct PigState {
  std::array<int16_t, kMostPigPlayers> scores{};
  int16_t sum = 0;  // of this turn
  int8_t player = 0;
  bool rolling = false;
};

class Pig final : public Rules<PigState> {
 public:
  explicit Pig(const PigOptions& options)
      : Rules({.players = options.players, .actions = kOne + 6, .board = {1 + 2 * options.players}}),
        goal_(options.goal) {}

  PigState first() const override { return {}; }
  double unit() const override { return 1; }
  int64_t player(const PigState& state) const override { return state.rolling ? kChance : state.player; }

  void legal(const PigState& state, std::span<bool> allowed) const override {
    if (has_won(state)) return;
    allowed[kRoll] = !state.rolling;
    allowed[kHold] = !state.rolling && state.sum > 0;
    std::ranges::fill(allowed.subspan(kOne), state.rolling);
  }

  void play(PigState& state, int64_t action, std::span<float> reward) const override {
    state.rolling = action == kRoll;
    if (action == kHold) state.scores[state.player] += state.sum;
    if (action == kHold || action == kOne) {
      state.sum = 0;
      state.player = static_cast<int8_t>((state.player + 1) % players());
    }
    if (action > kOne) state.sum += static_cast<int16_t>(action - kOne + 1);
    if (!has_won(state)) return;
    std::ranges::fill(reward, -1 / static_cast<float>(players() - 1));
    reward[state.player] = 1;
  }

  void observe(const PigState& state, std::span<float> board) const override {
    const auto goal = static_cast<float>(goal_);
    board[0] = state.sum / goal;
    for (int64_t i = 0; i < players(); ++i) board[1 + i] = state.scores[(state.player + i) % players()] / goal;
    board[1 + players() + state.player] = 1;
  }

  std::string action_name(int64_t action) const override {
    return action == kRoll ? "roll" : action == kHold ? "hold" : "a " + std::to_string(action - kOne + 1);
  }

  std::string draw(const PigState& state) const override {
    std::string text = "Scores:";
    for (int64_t i = 0; i < players(); ++i) text += " " + std::to_string(state.scores[i]);
    return text + ". This turn: " + std::to_string(state.sum) + ".\n";
  }

 private:
  static constexpr int64_t kRoll = 0;
  static constexpr int64_t kHold = 1;
  static constexpr int64_t kOne = 2;  // and the other faces after it

  bool has_won(const PigState& state) const { return state.scores[state.player] + state.sum >= goal_; }

  int64_t goal_;
};

}  // namespace

Fields detail::pig_fields(PigOptions& o) {
  return {Field("players", o.players, "With more than two, `value` has a number for each and learns `outcomes`.")
              .within(2, kMostPigPlayers),
          Field("goal", o.goal, "The score that wins.").within(1, 500)};
}

std::shared_ptr<TurnBasedGame> make_pig(const PigOptions& options) {
  check_fields("game", detail::pig_fields, options);
  return std::make_shared<Pig>(options);
}

}  // namespace tensordict
