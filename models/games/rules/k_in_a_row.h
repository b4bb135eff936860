#pragma once

// K in a row, with a bit for each cell. The cell of a stone is `row * columns + column`.

#include <tensordict/models/games.h>

#include <ATen/Functions.h>

#include <array>
#include <bit>
#include <bitset>

namespace tensordict::detail {

template <std::size_t Cells>
struct Stones {
  std::bitset<Cells> mine{};  // of the player to move
  std::bitset<Cells> theirs{};
  int32_t player = 0;
  int32_t won = 0;  // by the other
};

/// For boards of up to `Cells` cells.
template <std::size_t Cells>
class LineGame final : public Rules<Stones<Cells>> {
 public:
  using State = Stones<Cells>;
  using Bits = std::bitset<Cells>;

  explicit LineGame(const KInARowOptions& options)
      : Rules<State>({.actions = options.gravity ? options.columns : options.rows * options.columns,
                      .board = {2 * options.rows * options.columns}}),
        options_(options),
        cells_(options_.rows * options_.columns) {
    constexpr std::array<std::pair<int64_t, int64_t>, 4> kDirections{{{0, 1}, {1, 0}, {1, 1}, {1, -1}}};
    for (const auto& [up, right] : kDirections) {
      Direction& direction = directions_.emplace_back(Direction{.stride = up * options_.columns + right});
      for (int64_t cell = 0; cell < cells_; ++cell) {
        const int64_t last_row = cell / options_.columns + (options_.k - 1) * up;
        const int64_t last_column = cell % options_.columns + (options_.k - 1) * right;
        direction.starts[cell] = last_row < options_.rows && last_column >= 0 && last_column < options_.columns;
      }
    }
  }

  const KInARowOptions& options() const { return options_; }
  State first() const override { return {}; }
  double unit() const override { return 1; }
  int64_t player(const State& state) const override { return state.player; }

  void legal(const State& state, std::span<bool> allowed) const override {
    if (state.won) return;
    // With gravity, the last cells are the top row.
    const Bits free = ~(state.mine | state.theirs) >> (cells_ - allowed.size());
    for (std::size_t action = 0; action < allowed.size(); ++action) allowed[action] = free[action];
  }

  void play(State& state, int64_t action, std::span<float> reward) const override {
    const Bits taken = state.mine | state.theirs;
    int64_t cell = action;
    while (taken[cell]) cell += options_.columns;
    state.mine[cell] = true;
    if (has_line(state.mine)) {
      state.won = 1;
      reward[state.player] = 1;
      reward[1 - state.player] = -1;
    }
    std::swap(state.mine, state.theirs);
    state.player = 1 - state.player;
  }

  void observe(const State& state, std::span<float> board) const override {
    mark(state.mine, board.data());
    mark(state.theirs, board.data() + cells_);
  }

  TensorDict symmetries() const override {
    at::Tensor cells = grid_symmetries(options_.rows, options_.columns);
    if (options_.gravity) cells = cells.slice(0, 0, 2);
    return TensorDict(
        {{"board", at::cat({cells, cells + cells_}, 1)}, {"legal", cells.slice(1, 0, this->shape().actions)}},
        {cells.size(0)});
  }

  /// The first player has the crosses. An empty cell shows the action that fills it.
  std::string draw(const State& state) const override {
    const std::size_t width = std::to_string(this->shape().actions - 1).size() + 1;
    const auto padded = [&](const std::string& text) { return std::string(width - text.size(), ' ') + text; };
    std::string text;
    for (int64_t line = 0; line < options_.rows; ++line, text += '\n') {
      for (int64_t column = 0; column < options_.columns; ++column) {
        const int64_t cell = (options_.gravity ? options_.rows - 1 - line : line) * options_.columns + column;
        const bool is_empty = !state.mine[cell] && !state.theirs[cell];
        const std::string empty = options_.gravity ? "." : std::to_string(cell);
        text += padded(is_empty ? empty : state.mine[cell] == (state.player == 0) ? "X" : "O");
      }
    }
    for (int64_t column = 0; options_.gravity && column < options_.columns; ++column)
      text += padded(std::to_string(column));
    return options_.gravity ? text + '\n' : text;
  }

 private:
  struct Direction {
    int64_t stride;
    Bits starts{};  // the cells from which a whole line fits
  };

  bool has_line(const Bits& stones) const {
    Bits found;
    for (const Direction& direction : directions_) {
      Bits lines = direction.starts & stones;
      for (int64_t i = 1; i < options_.k; ++i) lines &= stones >> (i * direction.stride);
      found |= lines;
    }
    return found.any();
  }

  static void mark(const Bits& stones, float* plane) {
    for (std::size_t first = 0; first < Cells; first += 64) {
      for (std::uint64_t word = (stones >> first & Bits(~0ULL)).to_ullong(); word != 0; word &= word - 1) {
        plane[first + std::countr_zero(word)] = 1;
      }
    }
  }

  KInARowOptions options_;
  int64_t cells_;
  std::vector<Direction> directions_;
};

using SmallLineGame = LineGame<64>;

/// The game of a section that has the fields of KInARowOptions.
std::shared_ptr<TurnBasedGame> read_k_in_a_row(const Config& section);

}  // namespace tensordict::detail
