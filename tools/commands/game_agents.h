#pragma once

#include <tensordict/models/arena.h>
#include <tensordict/tools/progress.h>
#include <tensordict/tools/samples.h>

namespace tensordict::detail {

constexpr const char* kAnyPlayer = "A run of self-play, random, or rollouts:N for a search with N random games a move";

inline bool is_player_name(const std::string& name) { return name == "random" || name.starts_with("rollouts:"); }

inline GameAgent open_agent(const std::string& path, const Registry& registry, bool plays) {
  GameAgent agent = open_game_agent(find_config(path), {.warn = log_warning}, registry);
  if (plays && !agent.model.trained)
    log_warning("The weights of " + path + " are random; give a run folder for trained ones.");
  return agent;
}

}  // namespace tensordict::detail
