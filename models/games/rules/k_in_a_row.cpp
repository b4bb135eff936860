#include <tensordict/core/support/message.h>
#include <tensordict/models/config/support/raw.h>
#include <tensordict/models/games/rules/k_in_a_row.h>
#include <tensordict/models/games/search/plain_rules.h>

#include <ATen/ATen.h>

#include <algorithm>
#include <array>
#include <typeinfo>

namespace tensordict {
namespace {

constexpr int64_t kLongestSide = 1024;

/// Whether the stone at `cell` is one of `k` in a line.
bool completes_line(const KInARowOptions& rules, const float* stones, int64_t cell) {
  const int64_t row = cell / rules.columns;
  const int64_t column = cell % rules.columns;
  const auto run = [&](int64_t up, int64_t right) {
    int64_t length = 0;
    for (int64_t r = row + up, c = column + right;
         r >= 0 && r < rules.rows && c >= 0 && c < rules.columns && stones[r * rules.columns + c] != 0;
         r += up, c += right) {
      ++length;
    }
    return length;
  };
  constexpr std::array<std::pair<int64_t, int64_t>, 4> kDirections{{{0, 1}, {1, 0}, {1, 1}, {1, -1}}};
  return std::ranges::any_of(kDirections, [&](const auto& direction) {
    return 1 + run(direction.first, direction.second) + run(-direction.first, -direction.second) >= rules.k;
  });
}

at::Tensor checked(const at::Tensor& tensor, const char* name, at::ScalarType dtype, at::IntArrayRef shape) {
  if (tensor.sizes() != shape) {
    detail::fail<ShapeError>("KInARow::step: ", name, " has shape ", tensor.sizes(), ", not ", shape);
  }
  if (tensor.scalar_type() != dtype) {
    detail::fail<TypeError>("KInARow::step: ", name, " has dtype ", tensor.scalar_type(), ", not ", dtype);
  }
  return detail::readable(tensor, dtype);
}

constexpr std::size_t kFewCells = 64;
constexpr std::size_t kManyCells = 1024;

template <std::size_t Cells>
std::optional<detail::PlainBoards> as_line_game(const KInARow& game, const TensorDict& states) {
  const auto rules = std::make_shared<detail::LineGame<Cells>>(game);
  const int64_t cells = game.options().rows * game.options().columns;
  const at::Tensor boards = detail::readable(states.get("board"), at::kFloat);
  const at::Tensor legal = detail::readable(states.get("legal"), at::kBool);
  const auto* board = boards.const_data_ptr<float>();
  const auto* allowed = legal.const_data_ptr<bool>();
  std::vector<detail::Stones<Cells>> list(states.size(0));
  for (detail::Stones<Cells>& stones : list) {
    for (int64_t cell = 0; cell < cells; ++cell) {
      stones.mine[cell] = board[cell] != 0;
      stones.theirs[cell] = board[cells + cell] != 0;
    }
    stones.won = detail::any_of({allowed, static_cast<std::size_t>(game.actions())}) ? 0 : 1;
    if (!stones.won && (rules->has_line(stones.mine) || rules->has_line(stones.theirs))) return std::nullopt;
    board += 2 * cells;
    allowed += game.actions();
  }
  const TensorDict plain = rules->states(list);
  if (!plain.get("board").equal(boards) || !plain.get("legal").equal(legal)) return std::nullopt;
  return detail::PlainBoards{rules, plain.get("state")};
}

}  // namespace

std::optional<detail::PlainBoards> detail::as_plain_rules(const KInARow& game, const TensorDict& states) {
  const TensorDict usual = game.start(0);
  if (states.keys(Scope::Leaves).size() != usual.keys().size()) return std::nullopt;
  for (const auto& [key, value] : usual.items()) {
    const at::Tensor given = states.get(key, {});
    if (!given.defined() || !given.is_cpu() || given.dtype() != value.tensor().dtype() ||
        given.sizes().slice(1) != value.tensor().sizes().slice(1)) {
      return std::nullopt;
    }
  }
  const auto cells = static_cast<std::size_t>(game.options().rows * game.options().columns);
  if (cells > kManyCells) return std::nullopt;
  return cells <= kFewCells ? as_line_game<kFewCells>(game, states) : as_line_game<kManyCells>(game, states);
}

std::shared_ptr<TurnBasedGame> make_k_in_a_row(const KInARowOptions& options) {
  const KInARow game(options);
  const auto cells = static_cast<std::size_t>(options.rows * options.columns);
  if (cells > kManyCells)
    detail::fail<ConfigError>("k in a row: a board has at most ", kManyCells, " cells, not ", cells);
  if (cells <= kFewCells) return std::make_shared<detail::LineGame<kFewCells>>(game);
  return std::make_shared<detail::LineGame<kManyCells>>(game);
}

KInARow::KInARow(const KInARowOptions& options) : options_(options) {
  const auto [shorter, longer] = std::minmax(options.rows, options.columns);
  if (shorter < 1 || longer > kLongestSide) {
    detail::fail<ConfigError>("KInARow: rows and columns must be from 1 to ", kLongestSide, ", not ", options.rows,
                              " and ", options.columns);
  }
  if (options.k < 1 || options.k > longer) {
    detail::fail<ConfigError>("KInARow: k must be from 1 to ", longer, " on this board, not ", options.k);
  }
}

double KInARow::unit() const { return typeid(*this) == typeid(KInARow) ? 1 : 0; }

TensorDict KInARow::start(int64_t count) const {
  if (count < 0) detail::fail<ShapeError>("KInARow::start: the count is ", count, ", which is negative");
  return TensorDict({{"board", at::zeros({count, 2 * options_.rows * options_.columns}, at::kFloat)},
                     {"legal", at::ones({count, actions()}, at::kBool)},
                     {"reward", at::zeros({count}, at::kFloat)}},
                    {count});
}

TensorDict KInARow::step(const TensorDict& states, const at::Tensor& actions) const {
  const int64_t count = states.size(0);
  const int64_t cells = options_.rows * options_.columns;
  const int64_t width = this->actions();
  const at::Tensor old_boards = checked(states.get("board"), "\"board\"", at::kFloat, {count, 2 * cells});
  const at::Tensor old_legal = checked(states.get("legal"), "\"legal\"", at::kBool, {count, width});
  const at::Tensor moves = checked(actions, "the tensor of actions", at::kLong, {count});
  const at::Tensor boards = at::empty_like(old_boards);
  const at::Tensor legal = at::empty_like(old_legal);
  const at::Tensor rewards = at::empty({count}, at::kFloat);

  const auto* move = moves.const_data_ptr<int64_t>();
  const auto* before = old_boards.const_data_ptr<float>();
  const auto* was_legal = old_legal.const_data_ptr<bool>();
  auto* after = boards.data_ptr<float>();
  auto* is_legal = legal.data_ptr<bool>();
  auto* reward = rewards.data_ptr<float>();
  for (int64_t i = 0; i < count; ++i, before += 2 * cells, after += 2 * cells, was_legal += width, is_legal += width) {
    const int64_t action = move[i];
    if (action < 0 || action >= width || !was_legal[action]) {
      detail::fail<IndexError>("KInARow::step: action ", action, " is not legal in state ", i);
    }
    // The turn passes, so the two halves of the board change places.
    float* const mover = after + cells;
    std::copy_n(before + cells, cells, after);
    std::copy_n(before, cells, mover);
    int64_t cell = action;
    while (cell + width < cells && mover[cell] + after[cell] != 0) cell += width;  // only with gravity
    mover[cell] = 1;

    const bool won = completes_line(options_, mover, cell);
    reward[i] = won ? 1 : 0;
    std::copy_n(was_legal, width, is_legal);
    is_legal[action] = cell + width < cells;
    if (won) std::fill_n(is_legal, width, false);
  }
  return TensorDict({{"board", boards}, {"legal", legal}, {"reward", rewards}}, {count});
}

}  // namespace tensordict
