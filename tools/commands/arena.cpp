#include <tensordict/models/arena.h>
#include <tensordict/models/runs.h>
#include <tensordict/tools/commands/command.h>
#include <tensordict/tools/commands/game_agents.h>

#include <spdlog/spdlog.h>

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

GameAgent open_named(const std::string& name, const char* hint, bool plays, const Registry& registry) {
  try {
    return open_agent(name, registry, plays);
  } catch (const IoError& error) {
    if (std::filesystem::exists(name)) throw;
    throw IoError(fmt::format("{}; {}", error.what(), hint));
  }
}

bool have_like_states(const TurnBasedGame& first, const TurnBasedGame& second) {
  const TensorDict a = first.start(1), b = second.start(1);
  return std::ranges::all_of(a.keys(Scope::Leaves), [&](const Key& key) {
    return !b.contains(key) || a.get(key).sizes() == b.get(key).sizes();
  });
}

ArenaResult hold_match(const ArenaArguments& arguments, const Registry& registry) {
  std::array<std::optional<GameAgent>, 2> agents;
  std::optional<GameAgent> host;  // whose game is played
  if (!arguments.game.empty()) host = open_named(arguments.game, "--game takes a config or a run", false, registry);
  for (std::size_t i = 0; i < agents.size(); ++i) {
    if (is_player_name(arguments.players[i])) continue;
    const GameAgent& agent =
        agents[i].emplace(open_named(arguments.players[i], "a player is a run, random or rollouts:N", true, registry));
    if (!host) host = agent;
    if (agent.rules == host->rules) continue;
    const std::string misfit = fmt::format("{} was made for {{{}}}, and the match is of {{{}}}", arguments.players[i],
                                           agent.rules, host->rules);
    if (!have_like_states(*agent.game, *host->game)) throw ConfigError(misfit);
    spdlog::warn("{}.", misfit);
  }
  if (!host) throw ConfigError("neither player knows a game; add --game with a config, such as connect_four");
  const auto player = [&](std::size_t i) {
    if (!agents[i]) return named_player(host->game, arguments.players[i]);
    return search_player(host->game, agents[i]->model.module, arguments.simulations, agents[i]->search);
  };
  ArenaOptions options = arguments.match;
  options.seed = static_cast<std::uint64_t>(arguments.seed);
  return play_arena(*host->game, player(0), player(1), options);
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
           {"--game", &arguments->game, "A config or a run whose game is played (default: the first run's)"},
           {"--seed", &arguments->seed, "Of the openings, the dice and the players (default: 0)"},
           {"--json", &arguments->json, "Print JSON"}},
          [arguments](const Registry& registry) { print_match(*arguments, hold_match(*arguments, registry)); }};
}

}  // namespace tensordict::detail
