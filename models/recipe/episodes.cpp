#include <tensordict/core/support/message.h>
#include <tensordict/models/recipe/episodes.h>
#include <tensordict/models/rl/agents/agent.h>
#include <tensordict/models/runs.h>

namespace tensordict::detail {

Metrics evaluate_with(Algorithm& algorithm, const Recipe::Episodes& episodes, const Config& root,
                      const Registry& registry) {
  const auto* const agent = dynamic_cast<const Agent*>(&algorithm);
  if (agent == nullptr) {
    if (!episodes.count && !episodes.seed && episodes.video.empty() && episodes.output.empty())
      return algorithm.evaluate();
    if (!root.has("env")) {
      fail<ConfigError>("--episodes, --seed, --video and --output are for an agent, and this config has no env");
    }
  }
  const std::shared_ptr<rl::Environment> environment =
      agent != nullptr ? agent->evaluation_environment() : registry.make<rl::Environment>(root.child("env"));
  rl::EvaluationOptions options = agent != nullptr ? agent->evaluation_options() : rl::EvaluationOptions();
  options.episodes = episodes.count.value_or(options.episodes);
  options.seed = episodes.seed.value_or(options.seed);
  options.video = episodes.video;
  options.output = episodes.output;

  const std::vector<rl::Episode> played = rl::evaluate(*environment, algorithm.model(), options);
  std::vector<double> returns(played.size());
  std::ranges::transform(played, returns.begin(), &rl::Episode::total_reward);
  const Estimate estimate = estimate_mean(returns);
  Metrics metrics = rl::mean_results(played);
  metrics["return_low"] = estimate.low;
  metrics["return_high"] = estimate.high;
  metrics["episodes"] = static_cast<double>(estimate.count);
  return metrics;
}

}  // namespace tensordict::detail
