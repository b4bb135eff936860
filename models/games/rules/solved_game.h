#pragma once

// Every position of a small game, with perfect play.

#include <tensordict/models/arena.h>

namespace tensordict::detail {

/// Each position once, however it is reached, in order of the number of stones.
struct SolvedGame {
  std::string name;    // "3x3, 3 in a row"
  TensorDict states;   // [positions]
  at::Tensor next;     // int64 [positions, actions]: the position after an action; -1 if it is not legal
  at::Tensor value;    // float32 [positions]: 1, 0 or -1 for the player to move, and -1 once the other has won
  at::Tensor optimal;  // bool [positions, actions]: the actions that keep that value
};

/// Nothing unless the game is k in a row, with few enough positions to list.
std::optional<SolvedGame> solve(const TurnBasedGame& game);

struct GameTree {
  Tree tree;             // fields: move, board, legal, optimal, value
  at::Tensor ids;        // int64 [nodes], parents first
  at::Tensor positions;  // int64 [nodes]: each node's row in the SolvedGame
  at::Tensor parents;    // int64 [nodes]: each parent's place in `ids`; -1 for the root
};

/// A node for every sequence of moves; nothing if there are too many.
std::optional<GameTree> whole_tree(const SolvedGame& solved);

/// Plays every game in which the opponent makes only optimal moves, as either side. Gives the share of those that end
/// as well for `player` as perfect play would: in tic-tac-toe, that are not lost.
double accuracy_against_perfect_play(const SolvedGame& solved, const Player& player);

}  // namespace tensordict::detail
