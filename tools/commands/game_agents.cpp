#include <tensordict/tools/commands/command.h>
#include <tensordict/tools/commands/game_agents.h>
#include <tensordict/tools/progress.h>

namespace tensordict::detail {
namespace {

GameAgent open_agent(const std::string& name, const char* hint, const Registry& registry) {
  try {
    return open_game_agent(find_config(name), {.warn = log_warning}, registry);
  } catch (const IoError& error) {
    if (std::filesystem::exists(name)) throw;
    throw IoError(c10::str(error.what(), "; ", hint));
  }
}

bool have_like_states(const TurnBasedGame& first, const TurnBasedGame& second) {
  const TensorDict a = first.start(1), b = second.start(1);
  return std::ranges::all_of(a.keys(Scope::Leaves), [&](const Key& key) {
    return !b.contains(key) || a.get(key).sizes() == b.get(key).sizes();
  });
}

}  // namespace

bool is_game_name(const std::string& text, const Registry& registry) {
  if (registry.find<TurnBasedGame>(text) == nullptr) return text.starts_with('{');
  try {
    return !std::filesystem::exists(find_config(text));
  } catch (const IoError&) {
    return true;
  }
}

Lineup line_up(const std::string& game, const std::vector<std::string>& players, const Registry& registry) {
  Lineup lineup;
  NamedGame& host = lineup.host;
  if (is_game_name(game, registry)) {
    host = open_game(game, registry);
  } else if (!game.empty()) {
    const GameAgent agent =
        open_agent(game, "--game takes a game's name, such as othello, a config or a run", registry);
    host = {agent.game, agent.rules};
  }
  for (const std::string& name : players) {
    std::optional<GameAgent>& agent = lineup.agents.emplace_back();
    if (name == "random" || name == "perfect" || name.starts_with("rollouts:")) continue;
    agent = open_agent(name, "a player is a run, random, perfect or rollouts:N", registry);
    if (!agent->model.trained)
      log_warning("The weights of " + name + " are random; give a run folder for trained ones.");
    if (!host.game) host = {agent->game, agent->rules};
    if (agent->rules == host.rules) continue;
    const std::string misfit =
        c10::str(name, " was made for {", agent->rules, "}, and the match is of {", host.rules, "}");
    if (!have_like_states(*agent->game, *host.game)) throw ConfigError(misfit);
    log_warning(misfit + ".");
  }
  if (!host.game) throw ConfigError("no player knows a game; add --game with its name, such as othello");
  return lineup;
}

}  // namespace tensordict::detail
