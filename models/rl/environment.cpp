#include <tensordict/core/support/message.h>
#include <tensordict/models/rl/environment.h>

#include <cmath>

namespace tensordict::rl {

Spec ActionSpace::spec() const {
  return is_discrete() ? Spec{.dtype = at::kLong, .classes = choices} : Spec{.shape = {std::ssize(low)}};
}

Environment::Environment(int64_t count, Specs specs, ActionSpace actions, int64_t agents)
    : count_(count), agents_(agents), specs_(std::move(specs)), actions_(std::move(actions)) {
  const auto refuse = [](const auto&... parts) { detail::fail<ConfigError>("Environment: ", parts...); };
  if (count < 1) refuse("count must be at least 1, got ", count);
  if (specs_.empty()) refuse("it shows no observation");
  for (const char* taken : {"action", "reward", "terminated", "truncated", "done", "is_init", "next"}) {
    const auto is_taken = [&](const auto& entry) { return entry.first[0] == taken; };
    if (std::ranges::any_of(specs_, is_taken)) refuse("an observation cannot be called ", detail::quote(taken));
  }
  const auto& [choices, low, high, several, parts] = actions_;
  if (choices < 0 || (choices > 0) == (!low.empty() || !high.empty())) {
    refuse("the actions need either a positive number of choices, or low and high");
  }
  if (low.size() != high.size()) refuse("low has ", low.size(), " numbers, and high ", high.size());
  for (std::size_t i = 0; i < low.size(); ++i) {
    if (std::isfinite(high[i] - low[i]) && low[i] < high[i]) continue;
    refuse("the bounds must be finite, with low below high, not ", low[i], " and ", high[i]);
  }
  const auto legal = specs_.find("legal");
  if (legal != specs_.end() && (legal->second.dtype != at::kBool || legal->second.shape != std::vector{choices})) {
    refuse("\"legal\" must be a bool for each of the ", choices, " choices");
  }
}

}  // namespace tensordict::rl
