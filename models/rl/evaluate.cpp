#include <tensordict/core/support/message.h>
#include <tensordict/models/rl/evaluate.h>
#include <tensordict/models/rl/stepper.h>
#include <tensordict/nn/support/scopes.h>

namespace tensordict::rl {

using detail::fail;

std::vector<Episode> evaluate(Environment& environment, const ModulePtr& policy, const EvaluationOptions& options) {
  if (options.episodes < 1 || options.episodes > EvaluationOptions::kMostEpisodes) {
    fail<ConfigError>("evaluate: episodes must be from 1 to ", EvaluationOptions::kMostEpisodes, ", got ",
                      options.episodes);
  }
  if (options.max_steps < 1) fail<ConfigError>("evaluate: max_steps must be at least 1, got ", options.max_steps);

  internal::check_room(static_cast<double>(options.episodes) * sizeof(Episode), "evaluate: that many episodes");

  // Once all episodes have begun, an instance that is free plays further ones, which do not count.
  std::vector<int64_t> playing(environment.count());
  int64_t begun = 0;
  const auto seed_for = [&](int64_t instance, const Random& /*random*/) {
    playing[instance] = begun++;
    return options.seed + static_cast<std::uint64_t>(playing[instance]);
  };
  internal::Stepper s(environment, policy,
                      {.seed = options.seed, .explore = false, .keys = Keys{}, .accelerate = options.accelerate},
                      seed_for);
  const detail::Modes::Held acting = s.actor->acting();
  const detail::KeepRandomState random_state;

  std::vector<Episode> episodes(options.episodes);
  int64_t frames = 0;
  try {
    for (int64_t left = options.episodes; left > 0; frames += s.count) {
      s.step(0, [](std::size_t /*first*/, std::size_t /*end*/) {});
      for (int64_t i = 0; i < s.instances; ++i) {
        if (!s.is_over(i) && s.running[i].length < options.max_steps) continue;
        if (playing[i] < options.episodes) {
          episodes[playing[i]] = s.running[i];
          --left;
        }
        s.starts.push_back({i, seed_for(i, s.random)});
      }
      s.begin();
    }
  } catch (const std::exception& error) {
    fail<Error>("evaluate: at frame ", frames, ", ", detail::plain_message(error));
  }
  return episodes;
}

}  // namespace tensordict::rl
