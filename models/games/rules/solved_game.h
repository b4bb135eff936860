#pragma once

// Every position of a small game, with perfect play.

#include <tensordict/models/config/config.h>
#include <tensordict/models/search.h>

#include <optional>
#include <string>

namespace tensordict::detail {

/// Reads a `game` section.
KInARow read_game(const Config& section);
/// "3x3, 3 in a row", for messages and fingerprints.
std::string describe(const KInARow& game);

/// Each position once, however it is reached, in order of the number of stones.
struct SolvedGame {
  TensorDict states;   // [positions]
  at::Tensor next;     // int64 [positions, actions]: the position after an action; -1 if it is not legal
  at::Tensor value;    // float32 [positions]: 1, 0 or -1 for the player to move, and -1 once the other has won
  at::Tensor optimal;  // bool [positions, actions]: the actions that keep that value
};

/// Nothing if the game has too many positions to list.
std::optional<SolvedGame> solve(const KInARow& game);

struct GameTree {
  Tree tree;             // fields: move, board, legal, optimal, value
  at::Tensor ids;        // int64 [nodes], parents first
  at::Tensor positions;  // int64 [nodes]: each node's row in the SolvedGame
  at::Tensor parents;    // int64 [nodes]: each parent's place in `ids`; -1 for the root
};

/// A node for every sequence of moves; nothing if there are too many.
std::optional<GameTree> whole_tree(const SolvedGame& solved);

struct MatchScore {
  double games = 0;
  double spoiled = 0;  // those that end worse for the player than perfect play would; in tic-tac-toe, the lost ones
};

/// Plays every game in which the opponent makes only optimal moves, as either side. `player` maps states to actions.
MatchScore play_perfect_opponent(const SolvedGame& solved, const std::function<at::Tensor(const TensorDict&)>& player);

}  // namespace tensordict::detail
