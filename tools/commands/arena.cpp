#include <tensordict/models/arena.h>
#include <tensordict/models/runs.h>
#include <tensordict/tools/commands/command.h>
#include <tensordict/tools/commands/game_agents.h>

#include <spdlog/fmt/fmt.h>

#include <array>
#include <iostream>

namespace tensordict::detail {
namespace {

struct ArenaArguments {
  std::array<std::string, 2> players;
  std::string game;
  ArenaOptions match;
  int64_t seed = 0;
  int64_t simulations = 100;
  bool json = false;
};

ArenaResult hold_match(const ArenaArguments& arguments, const Registry& registry) {
  const Lineup lineup = line_up(arguments.game, {arguments.players.begin(), arguments.players.end()}, registry);
  const auto player = [&](std::size_t i) {
    const std::optional<GameAgent>& agent = lineup.agents[i];
    if (!agent) return named_player(lineup.host.game, arguments.players[i]);
    return search_player(lineup.host.game, agent->model.module, arguments.simulations, agent->search);
  };
  ArenaOptions options = arguments.match;
  options.seed = static_cast<std::uint64_t>(arguments.seed);
  return play_arena(*lineup.host.game, player(0), player(1), options);
}

void print_match(const ArenaArguments& arguments, const ArenaResult& result) {
  if (arguments.json) {
    std::cout << to_json({{"games", static_cast<double>(arguments.match.games)},
                          {"wins", static_cast<double>(result.wins)},
                          {"draws", static_cast<double>(result.draws)},
                          {"losses", static_cast<double>(result.losses)},
                          {"score", result.score.value},
                          {"score_low", result.score.low},
                          {"score_high", result.score.high},
                          {"elo", result.elo.value},
                          {"elo_low", result.elo.low},
                          {"elo_high", result.elo.high}});
    return;
  }
  std::cout << fmt::format(
      "{} against {}: {} won, {} drawn, {} lost\nScore {:.3f} (95%: {:.3f} to {:.3f}), Elo {:+.0f} ({:+.0f} to "
      "{:+.0f})\n",
      arguments.players[0], arguments.players[1], result.wins, result.draws, result.losses, result.score.value,
      result.score.low, result.score.high, result.elo.value, result.elo.low, result.elo.high);
}

}  // namespace

Command arena_command() {
  const auto arguments = std::make_shared<ArenaArguments>();
  return {"arena",
          "Play two game agents against each other, and give the first one's score and Elo",
          "arena runs/connect_four rollouts:1000 --games 200",
          {{"first", &arguments->players[0], kAnyPlayer, true},
           {"second", &arguments->players[1], "The same", true},
           {"--games", &arguments->match.games, "How many to play (default: 100)"},
           {"--simulations", &arguments->simulations, "For each move of a run; 0 is its network alone (default: 100)"},
           {"--random-moves", &arguments->match.random_moves, "With which each game opens (default: 2)"},
           {"--game", &arguments->game, kAnyGame},
           {"--seed", &arguments->seed, "Of the openings, the dice and the players (default: 0)"},
           {"--json", &arguments->json, "Print JSON"}},
          [arguments](const Registry& registry) { print_match(*arguments, hold_match(*arguments, registry)); }};
}

}  // namespace tensordict::detail
