#include <tensordict/models/arena.h>
#include <tensordict/models/runs.h>
#include <tensordict/tools/commands/command.h>
#include <tensordict/tools/commands/game_agents.h>

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <spdlog/fmt/fmt.h>
#include <spdlog/fmt/ranges.h>

#include <fstream>
#include <iostream>
#include <random>

namespace tensordict::detail {
namespace {

struct PlayArguments {
  std::string rival;
  std::string game;
  int64_t seat = 0;
  int64_t simulations = 1000;
  std::optional<int64_t> seed;
  std::string dot;
};

/// Nothing if the person leaves.
std::optional<int64_t> ask_for_move(const TurnBasedGame& game, const at::Tensor& legal) {
  std::vector<std::string> names;
  std::map<std::string, int64_t> actions;
  for (int64_t action = 0; action < legal.size(0); ++action) {
    if (legal[action].item<bool>()) actions.emplace(names.emplace_back(game.action_name(action)), action);
  }
  for (std::string line;; std::cout << "That is not one of the moves.\n") {
    std::cout << fmt::format("Your move ({}, or quit): ", fmt::join(names, ", ")) << std::flush;
    if (!std::getline(std::cin, line)) return std::nullopt;
    line.erase(line.find_last_not_of(" \t\r") + 1).erase(0, line.find_first_not_of(" \t"));
    if (actions.contains(line)) return actions.at(line);
    if (line == "quit") return std::nullopt;
  }
}

int64_t answer(const Lineup& lineup, const TensorDict& state, const PlayArguments& arguments,
               at::Generator& generator) {
  const GameAgent& agent = *lineup.agents[0];
  Search search(lineup.host.game, state, agent.search);
  const SearchResult found = search.run(*agent.model.module, arguments.simulations, generator);
  if (!arguments.dot.empty() && !(std::ofstream(arguments.dot) << search.dot() << std::flush)) {
    throw IoError("cannot write " + arguments.dot);
  }
  const auto action = found.action.item<int64_t>();
  std::cout << fmt::format("Player {} plays {}, and expects {:+.2f}.\n", state.get("player").item<int64_t>(),
                           lineup.host.game->action_name(action), found.value.item<float>());
  return action;
}

void play_person(PlayArguments arguments, const Registry& registry) {
  if (arguments.game.empty() && is_game_name(arguments.rival, registry)) std::swap(arguments.game, arguments.rival);
  if (arguments.rival.empty()) arguments.rival = c10::str("rollouts:", std::max<int64_t>(arguments.simulations, 1));
  const Lineup lineup = line_up(arguments.game, {arguments.rival}, registry);
  const Player named = named_player(lineup.host.game, arguments.rival);
  if (named && !arguments.dot.empty())
    throw ConfigError("--dot draws the search of a run, and the rival is " + arguments.rival);
  if (!named) check_output(arguments.dot, {find_config(arguments.rival)});
  const TurnBasedGame& game = *lineup.host.game;
  if (arguments.seat < 0 || arguments.seat >= game.players()) {
    throw ConfigError(fmt::format("--seat must be from 0 to {}, got {}", game.players() - 1, arguments.seat));
  }
  if (arguments.simulations < 0) throw ConfigError("--simulations must be at least 0");
  check_search_fits(game, game.start(1), arguments.simulations);
  if (!arguments.dot.empty() && std::filesystem::path(arguments.dot).extension() != ".dot") {
    throw ConfigError("--dot must end in .dot, got " + arguments.dot);
  }
  if (!named) lineup.agents[0]->model.module->eval();
  at::Generator generator =
      at::detail::createCPUGenerator(static_cast<std::uint64_t>(arguments.seed.value_or(std::random_device()())));

  TensorDict state = game.start(1);
  at::Tensor rewards = at::zeros({game.players()});
  while (state.get("legal").any().item<bool>()) {
    const auto player = state.get("player").item<int64_t>();
    std::optional<int64_t> action;
    if (player == TurnBasedGame::kChance) {
      action = state.get("chance").cpu().multinomial(1, false, generator).item<int64_t>();
      std::cout << "Chance gives " << game.action_name(*action) << ".\n";
    } else if (player == arguments.seat) {
      std::cout << '\n' << game.show(state.index({0}));
      action = ask_for_move(game, state.get("legal")[0]);
    } else if (named) {
      action = named(state, generator).item<int64_t>();
      std::cout << "Player " << player << " plays " << game.action_name(*action) << ".\n";
    } else {
      action = answer(lineup, state, arguments, generator);
    }
    if (!action) {
      std::cout << "\nThe game is left unfinished.\n";
      return;
    }
    state = game.step(state, at::full({1}, *action, at::kLong));
    rewards += state.get("reward")[0].cpu();
  }
  const at::Tensor own = rewards[arguments.seat];
  const char* verdict = (rewards > own).any().item<bool>()           ? "You lose."
                        : (rewards == own).sum().item<int64_t>() > 1 ? "It is a draw."
                                                                     : "You win.";
  std::cout << '\n' << game.show(state.index({0}));
  std::cout << (game.players() > 1 ? verdict : fmt::format("Your return is {:g}.", own.item<float>())) << '\n';
}

}  // namespace

Command play_command() {
  const auto arguments = std::make_shared<PlayArguments>();
  return {"play",
          "Play a game against a trained agent or a search, in the terminal",
          "play runs/connect_four --seat 1",
          {{"rival", &arguments->rival, std::string(kAnyPlayer) + "; or a game's name, to play it against rollouts"},
           {"--game", &arguments->game, kAnyGame},
           {"--seat", &arguments->seat, "Which player you are; the agent is all the others (default: 0)"},
           {"--simulations", &arguments->simulations, "For each of its moves; 0 is its network alone (default: 1000)"},
           {"--seed", &arguments->seed, "Of the dice (default: a new one)"},
           {"--dot", &arguments->dot, "A .dot file, in which its latest search is drawn"}},
          [arguments](const Registry& registry) { play_person(*arguments, registry); }};
}

}  // namespace tensordict::detail
