// The rules of the built-in games.

#include "games.h"

#include <tensordict/core/ops.h>
#include <tensordict/models/arena.h>

namespace tensordict::testing::games_test {
namespace {

TensorDict children(const Game& game, const TensorDict& states) {
  const at::Tensor moves = states.get("legal").nonzero();
  return game.step(states.index({moves.select(1, 0)}), moves.select(1, 1));
}

TensorDict played(const TurnBasedGame& game, const std::vector<int64_t>& actions) {
  TensorDict state = game.start(1);
  for (const int64_t action : actions) state = game.step(state, at::full({1}, action, at::kLong));
  return state;
}

/// Othello's discs that a move turns, cell by cell. `board` has the mover's discs, then the other's.
std::vector<int64_t> turned_by(const float* board, int64_t cell) {
  std::vector<int64_t> turned;
  for (int way = 0; way < 9 && board[cell] + board[64 + cell] == 0; ++way) {
    std::vector<int64_t> line;
    for (int64_t row = cell / 8, column = cell % 8;;) {
      row += way / 3 - 1;
      column += way % 3 - 1;
      if (std::min(row, column) < 0 || std::max(row, column) > 7) break;
      if (board[8 * row + column] == 1) turned.insert(turned.end(), line.begin(), line.end());
      if (board[64 + 8 * row + column] == 0) break;
      line.push_back(8 * row + column);
    }
  }
  return turned;
}

std::vector<bool> placeable(const at::Tensor& board) {
  std::vector<bool> cells(64);
  for (int64_t cell = 0; cell < 64; ++cell) cells[cell] = !turned_by(board.const_data_ptr<float>(), cell).empty();
  return cells;
}

}  // namespace

TEST_CASE("Othello has the known numbers of lines from the start") {
  const auto game = make_othello();
  TensorDict states = game->start(1);
  for (const int64_t count : {4, 12, 56, 244, 1396, 8200}) {
    states = children(*game, states);
    CHECK(states.size(0) == count);
  }
}

TEST_CASE("random games of Othello follow the rules cell by cell, with passes") {
  const auto game = make_othello();
  at::Generator generator = seeded(0);
  int64_t passes = 0;
  for (int round = 0; round < 12; ++round) {
    TensorDict state = game->start(1);
    while (true) {
      const at::Tensor board = state.get("board")[0].clone();
      std::vector<bool> legal = placeable(board);
      legal.push_back(legal == std::vector<bool>(64) && placeable(board.roll(64)) != legal);
      const bool* given = state.get("legal").const_data_ptr<bool>();
      REQUIRE(std::vector<bool>(given, given + 65) == legal);
      if (legal == std::vector<bool>(65)) break;
      REQUIRE_FALSE(state.get("reward").any().item<bool>());

      const at::Tensor action = random_player()(state, generator);
      if (const auto cell = action.item<int64_t>(); cell < 64) {
        for (const int64_t disc : turned_by(board.const_data_ptr<float>(), cell)) {
          board[disc] = 1;
          board[64 + disc] = 0;
        }
        board[cell] = 1;
      } else {
        ++passes;
      }
      state = game->step(state, action);
      REQUIRE(state.get("board")[0].equal(board.roll(64)));
    }
    const at::Tensor discs = state.get("board").view({2, 64}).sum(1).roll(state.get("player").item<int64_t>());
    CHECK(state.get("reward")[0].equal((discs - discs.flip(0)).sign()));
  }
  CHECK(passes > 0);
}

TEST_CASE("a symmetry takes a game's first moves to other first moves, and their positions with them") {
  for (const auto& [game, count] :
       {std::pair(make_k_in_a_row(), 8), {make_k_in_a_row({3, 4, 3}), 4}, {make_k_in_a_row({6, 7, 4, true}), 2}}) {
    const TensorDict symmetries = game->symmetries();
    REQUIRE(symmetries.size(0) == count);
    const at::Tensor boards = children(*game, game->start(1)).get("board");
    for (const TensorDict& symmetry : symmetries.unbind(0)) {
      CHECK(boards.index_select(0, symmetry.get("legal")).index_select(1, symmetry.get("board")).equal(boards));
    }
  }
  const auto othello = make_othello();
  const TensorDict state = played(*othello, {19, 18, 17});
  for (const TensorDict& symmetry : othello->symmetries().unbind(0)) {
    const at::Tensor legal = state.get("legal")[0].index_select(0, symmetry.get("legal"));
    CHECK(placeable(state.get("board")[0].index_select(0, symmetry.get("board"))) ==
          std::vector<bool>(legal.const_data_ptr<bool>(), legal.const_data_ptr<bool>() + 64));
  }
}

TEST_CASE("in Pig a turn goes on until a hold or a one") {
  constexpr int64_t kRoll = 0, kHold = 1, kOne = 2, kFour = 5, kSix = 7;
  const auto game = make_pig({.players = 3, .goal = 16});
  const TensorDict rolling = played(*game, {kRoll});
  CHECK(rolling.get("player").item<int64_t>() == TurnBasedGame::kChance);
  CHECK(rolling.get("chance")[0].allclose((at::arange(8) >= kOne) / 6));

  const auto board = [&](const std::vector<int64_t>& actions) { return played(*game, actions).get("board")[0]; };
  CHECK(board({kRoll, kFour, kRoll, kSix}).equal(at::tensor({10 / 16.F, 0.F, 0.F, 0.F, 1.F, 0.F, 0.F})));
  CHECK(board({kRoll, kFour, kRoll, kOne}).equal(at::tensor({0.F, 0.F, 0.F, 0.F, 0.F, 1.F, 0.F})));
  CHECK(board({kRoll, kFour, kHold}).equal(at::tensor({0.F, 0.F, 0.F, 0.25F, 0.F, 1.F, 0.F})));
  const TensorDict end = played(*game, {kRoll, kOne, kRoll, kSix, kRoll, kSix, kRoll, kFour});
  CHECK_FALSE(end.get("legal").any().item<bool>());
  CHECK(end.get("reward")[0].equal(at::tensor({-0.5F, 1.F, -0.5F})));
}

TEST_CASE("plain rules refuse illegal moves, other games' states and impossible sizes") {
  const auto game = make_othello();
  const at::Tensor corner = at::zeros({1}, at::kLong);
  CHECK_ERROR(IndexError, "action 0 is not legal in state 0", game->step(game->start(1), corner));
  CHECK_ERROR(ShapeError, "the actions have shape [1], not [2]", game->step(game->start(2), corner));
  CHECK_ERROR(TypeError, "not int64", game->step(game->start(1), corner.to(at::kInt)));
  CHECK_ERROR(ShapeError, "are not this game's", game->step(make_pig()->start(1), corner));
  CHECK_ERROR(ConfigError, "0 actions", TabledGame(2, 0, {}));
  CHECK_ERROR(ConfigError, "players: must be from 2 to 8", make_pig({.players = 1}));
  CHECK_ERROR(ConfigError, "at most 1024 cells", make_k_in_a_row({40, 40, 5}));
}

}  // namespace tensordict::testing::games_test
