#include <tensordict/models/arena.h>
#include <tensordict/models/games/self_play/referee.h>

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

namespace tensordict {
namespace {

/// Wilson's interval. Draws make the true one narrower, so it errs on the safe side.
ArenaResult::Estimate estimate_score(double score, double games) {
  constexpr double kZ = 1.959964;
  const double prior = kZ * kZ / games;
  const double middle = (score + prior / 2) / (1 + prior);
  const double half = kZ * std::sqrt((score * (1 - score) + prior / 4) / games) / (1 + prior);
  return {score, score > 0 ? middle - half : 0, score < 1 ? middle + half : 1};
}

double elo_of(double score) { return 400 * std::log10(score / (1 - score)); }

/// `returns` is [games, players].
ArenaResult count_results(const at::Tensor& returns, const at::Tensor& seats) {
  const at::Tensor leads = (returns.gather(1, seats.unsqueeze(1)) - returns).sign();
  const auto games = static_cast<double>(returns.size(0));
  const int64_t rivals = returns.size(1) - 1;
  ArenaResult result{.wins = (leads.sum(1) == rivals).sum().item<int64_t>(),
                     .losses = (leads < 0).any(1).sum().item<int64_t>()};
  result.draws = returns.size(0) - result.wins - result.losses;
  result.score =
      estimate_score((1 + leads.sum(at::kDouble).item<double>() / games / static_cast<double>(rivals)) / 2, games);
  const double least = 0.5 / games;
  result.elo = {elo_of(std::clamp(result.score.value, least, 1 - least)), elo_of(result.score.low),
                elo_of(result.score.high)};
  return result;
}

}  // namespace

ArenaResult play_arena(const TurnBasedGame& game, const Player& first, const Player& second,
                       const ArenaOptions& options) {
  using detail::fail;
  constexpr int64_t kMostGames = 1'000'000;
  if (!first || !second) fail<ConfigError>("arena: the ", first ? "second" : "first", " player is empty");
  if (options.games < 1 || options.games > kMostGames || options.random_moves < 0 ||
      options.random_moves > detail::kLongestGame) {
    fail<ConfigError>("arena: games must be from 1 to ", kMostGames, " and random moves from 0 to ",
                      detail::kLongestGame, ", not ", options.games, " and ", options.random_moves);
  }
  at::Generator generator = at::detail::createCPUGenerator(options.seed);
  const detail::Referee referee(game, game.start(1), generator);
  const int64_t players = game.players();
  if (players < 2) fail<ConfigError>("arena: a game of one player has no rival");

  const at::Tensor games = at::arange(options.games, at::kLong);
  const at::Tensor seats = games % players;
  const TensorDict openings =
      referee.openings(at::full({(options.games - 1) / players + 1}, options.random_moves, at::kLong))
          .index({games.floor_divide(players)});
  const at::Tensor returns = referee.play_out(openings, [&](const TensorDict& states, const at::Tensor& rows) {
    const at::Tensor is_first = referee.read(states).player == seats.index_select(0, rows);
    const at::Tensor actions = at::empty_like(rows);
    for (const auto& [player, mine] : {std::pair(&first, is_first), std::pair(&second, ~is_first)}) {
      const at::Tensor places = detail::places_of(mine);
      if (places.numel() == 0) continue;
      actions.index_copy_(0, places,
                          detail::checked_actions((*player)(states.index({places}), generator), places.size(0)));
    }
    return actions;
  });
  return count_results(returns + referee.read(openings).reward, seats);
}

}  // namespace tensordict
