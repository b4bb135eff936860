#include <tensordict/core/support/message.h>
#include <tensordict/models/config/document.h>
#include <tensordict/models/recipe/episodes.h>
#include <tensordict/models/rl/agents/agent.h>
#include <tensordict/models/runs.h>

namespace tensordict::detail {

namespace {

Metrics play_episodes(rl::Environment& environment, const ModulePtr& model, rl::EvaluationOptions options,
                      const Recipe::Episodes& episodes) {
  options.episodes = episodes.count.value_or(options.episodes);
  options.seed = episodes.seed.value_or(options.seed);
  options.video = episodes.video;
  options.output = episodes.output;

  const std::vector<rl::Episode> played = rl::evaluate(environment, model, options);
  std::vector<double> returns(played.size());
  std::ranges::transform(played, returns.begin(), &rl::Episode::total_reward);
  const Estimate estimate = estimate_mean(returns);
  Metrics metrics = rl::mean_results(played);
  metrics["return_low"] = estimate.low;
  metrics["return_high"] = estimate.high;
  metrics["episodes"] = static_cast<double>(estimate.count);
  return metrics;
}

}  // namespace

Metrics evaluate_in_env(const ModulePtr& model, const Recipe::Episodes& episodes, const Config& root,
                        const Registry& registry) {
  if (!root.has("env")) {
    fail<ConfigError>("--episodes, --seed, --video and --output are for an agent, and this config has no env");
  }
  const std::shared_ptr<rl::Environment> environment = registry.make<rl::Environment>(root.child("env"));
  check_all_read(root.child("env"));
  return play_episodes(*environment, model, {}, episodes);
}

Metrics evaluate_with(Algorithm& algorithm, const Recipe::Episodes& episodes, const Config& root,
                      const Registry& registry) {
  if (const auto* const agent = dynamic_cast<const Agent*>(&algorithm)) {
    return play_episodes(*agent->evaluation_environment(), agent->model(), agent->evaluation_options(), episodes);
  }
  const bool plays = episodes.count || episodes.seed || !episodes.video.empty() || !episodes.output.empty();
  return plays ? evaluate_in_env(algorithm.model(), episodes, root, registry) : algorithm.evaluate();
}

}  // namespace tensordict::detail
