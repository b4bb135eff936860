// The match of a small game of k in a row against perfect play.

#include <tensordict/models/arena.h>
#include <tensordict/models/games/rules/k_in_a_row.h>
#include <tensordict/models/games/rules/solved_game.h>
#include <tensordict/models/games/self_play/sources.h>

#include <ATen/CPUGeneratorImpl.h>

namespace tensordict::detail {
namespace {

/// Any game that can be solved fits.
using SmallLineGame = LineGame<64>;

/// The states of `game` that have these boards, none of which is won.
TensorDict states_with_boards(const SmallLineGame& game, const at::Tensor& boards) {
  const auto board = boards.accessor<float, 2>();
  const int64_t cells = boards.size(1) / 2;
  std::vector<SmallLineGame::State> states(boards.size(0));
  for (int64_t i = 0; i < boards.size(0); ++i) {
    for (int64_t cell = 0; cell < cells; ++cell) {
      states[i].mine[cell] = board[i][cell] != 0;
      states[i].theirs[cell] = board[i][cells + cell] != 0;
    }
    states[i].player = states[i].theirs.count() > states[i].mine.count() ? 1 : 0;
  }
  return game.states(states);
}

}  // namespace

Score against_perfect_play(const KInARow& game, int64_t simulations, const SearchOptions& search) {
  const auto solved = std::make_shared<std::optional<std::optional<SolvedGame>>>();
  return [=](TensorDictModule& model, at::Device device) -> std::optional<double> {
    if (!solved->has_value()) solved->emplace(solve(game));
    if (!**solved) return std::nullopt;
    const auto rules = std::make_shared<SmallLineGame>(game);
    SearchOptions options = search;
    options.device = device;
    const Player player = search_player(rules, ModulePtr(ModulePtr(), &model), simulations, options);
    at::Generator generator = at::detail::createCPUGenerator(0);
    const MatchScore score = play_perfect_opponent(***solved, [&](const TensorDict& states) {
      return player(states_with_boards(*rules, states.get("board")), generator);
    });
    return 1 - score.spoiled / score.games;
  };
}

}  // namespace tensordict::detail
