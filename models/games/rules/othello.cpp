// Othello, with a bit for each cell. A player who cannot place a disc passes, and the game ends when neither can.

#include <tensordict/models/games.h>

#include <ATen/Functions.h>

#include <array>
#include <bit>

namespace tensordict {
namespace {

using Discs = std::uint64_t;

struct OthelloState {
  Discs mine;  // of the player to move
  Discs theirs;
  int64_t player;
};

class Othello final : public Rules<OthelloState> {
 public:
  Othello() : Rules({.players = 2, .actions = kPass + 1, .board = {2 * kCells}}) {}

  /// Black, who moves first, has e4 and d5.
  OthelloState first() const override { return {disc(28) | disc(35), disc(27) | disc(36), 0}; }
  double unit() const override { return 1; }
  int64_t player(const OthelloState& state) const override { return state.player; }

  void legal(const OthelloState& state, std::span<bool> allowed) const override {
    const Discs cells = moves(state.mine, state.theirs);
    for (Discs rest = cells; rest != 0; rest &= rest - 1) allowed[std::countr_zero(rest)] = true;
    allowed[kPass] = cells == 0 && moves(state.theirs, state.mine) != 0;
  }

  void play(OthelloState& state, int64_t action, std::span<float> reward) const override {
    const Discs placed = action == kPass ? 0 : disc(action);
    Discs turned = 0;
    for (const Direction direction : kDirections) {
      const Discs line = run(placed, state.theirs, direction);
      if ((shift(line, direction) & state.mine) != 0) turned |= line;
    }
    state = {state.theirs & ~turned, state.mine | placed | turned, 1 - state.player};
    if (moves(state.mine, state.theirs) != 0 || moves(state.theirs, state.mine) != 0) return;
    const int lead = std::popcount(state.mine) - std::popcount(state.theirs);
    reward[state.player] = lead > 0 ? 1 : lead < 0 ? -1 : 0;
    reward[1 - state.player] = 0 - reward[state.player];
  }

  void observe(const OthelloState& state, std::span<float> board) const override {
    for (Discs rest = state.mine; rest != 0; rest &= rest - 1) board[std::countr_zero(rest)] = 1;
    for (Discs rest = state.theirs; rest != 0; rest &= rest - 1) board[kCells + std::countr_zero(rest)] = 1;
  }

  TensorDict symmetries() const override {
    const at::Tensor cells = grid_symmetries(8, 8);
    return TensorDict(
        {{"board", at::cat({cells, cells + kCells}, 1)}, {"legal", at::constant_pad_nd(cells, {0, 1}, kPass)}},
        {cells.size(0)});
  }

  std::string action_name(int64_t action) const override {
    return action == kPass ? "pass" : static_cast<char>('a' + action % 8) + std::to_string(action / 8 + 1);
  }

  std::string draw(const OthelloState& state) const override {
    const Discs black = state.player == 0 ? state.mine : state.theirs;
    std::string text = "  a b c d e f g h";
    for (int64_t cell = 0; cell < kCells; ++cell) {
      if (cell % 8 == 0) text += '\n' + std::to_string(cell / 8 + 1);
      text += (black & disc(cell)) != 0 ? " X" : ((state.mine | state.theirs) & disc(cell)) != 0 ? " O" : " .";
    }
    return text + '\n';
  }

 private:
  struct Direction {
    int step;
    Discs reached;  // the cells that one can come to without leaving the board
  };

  static constexpr int64_t kCells = 64;
  static constexpr int64_t kPass = kCells;
  static constexpr Discs kNotA = 0xfefefefefefefefe;
  static constexpr Discs kNotH = 0x7f7f7f7f7f7f7f7f;
  static constexpr std::array<Direction, 8> kDirections{
      {{1, kNotA}, {9, kNotA}, {-7, kNotA}, {-1, kNotH}, {-9, kNotH}, {7, kNotH}, {8, ~Discs{}}, {-8, ~Discs{}}}};

  static Discs disc(int64_t cell) { return Discs{1} << cell; }
  static Discs shift(Discs discs, Direction to) {
    return (to.step > 0 ? discs << to.step : discs >> -to.step) & to.reached;
  }

  /// The unbroken lines of `theirs` that start beside `from`.
  static Discs run(Discs from, Discs theirs, Direction direction) {
    Discs line = 0;
    for (int length = 0; length < 6; ++length) line |= shift(from | line, direction) & theirs;
    return line;
  }

  static Discs moves(Discs mine, Discs theirs) {
    Discs cells = 0;
    for (const Direction direction : kDirections) cells |= shift(run(mine, theirs, direction), direction);
    return cells & ~(mine | theirs);
  }
};

}  // namespace

std::shared_ptr<TurnBasedGame> make_othello() { return std::make_shared<Othello>(); }

}  // namespace tensordict
