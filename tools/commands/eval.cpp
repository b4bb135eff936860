#include <tensordict/core/support/message.h>
#include <tensordict/models/runs.h>
#include <tensordict/tools/commands/model_arguments.h>

#include <spdlog/fmt/fmt.h>

#include <array>
#include <cmath>
#include <iostream>

namespace tensordict::detail {
namespace {

struct EvalArguments : ModelArguments {
  std::optional<int64_t> episodes;
  std::optional<int64_t> seed;
  std::string video;
  std::string output;
  bool json = false;
};

/// Takes an agent's return and its interval out of `metrics`, and words them.
std::string take_return(Metrics& metrics) {
  const auto take = [&](const char* name) { return metrics.extract(name).mapped(); };
  const double episodes = take("episodes");
  const double low = take("return_low");
  const double high = take("return_high");
  return fmt::format("{:.0f} episode{}: return {:.5g}{}, ", episodes, episodes == 1 ? "" : "s", take("return"),
                     std::isnan(low) ? "" : fmt::format(" (95% interval {:.5g} to {:.5g})", low, high));
}

void evaluate(const EvalArguments& arguments, const Registry& registry) {
  if (arguments.seed.value_or(0) < 0) fail<ConfigError>("--seed must be at least 0, got ", *arguments.seed);
  const Recipe recipe = arguments.recipe(registry);
  for (const std::string& output : {arguments.video, arguments.output}) {
    check_output(output, {arguments.path(), arguments.weights}, arguments.overrides);
  }
  use_threads(recipe.threads());
  Metrics metrics = recipe.evaluate({arguments.episodes, arguments.seed, arguments.video, arguments.output});
  if (arguments.json) {
    std::cout << to_json(metrics);
    return;
  }
  if (const auto rows = metrics.extract("rows")) std::cout << static_cast<int64_t>(rows.mapped()) << " rows: ";
  const auto has = [&](const char* name) { return metrics.contains(name); };
  if (std::ranges::all_of(std::array{"episodes", "return", "return_low", "return_high"}, has)) {
    std::cout << take_return(metrics);
  }
  std::cout << describe_evaluation(metrics) << '\n';
}

}  // namespace

Command eval_command() {
  const auto arguments = std::make_shared<EvalArguments>();
  return {"eval", "Score a trained model on its held-out data or on a test file, or an agent in its environment",
          "eval runs/actor_critic data.path=test.safetensors --json",
          arguments->with_all(
              "data.path=TEST_FILE",
              {{"--episodes", &arguments->episodes, "How many an agent plays (default: its eval_episodes)"},
               {"--seed", &arguments->seed, "Episode i begins from this seed plus i (default: 0)"},
               {"--video", &arguments->video, "A .gif file for the first episode"},
               {"--output", &arguments->output, "A .safetensors file or a folder for the steps of all episodes"},
               {"--json", &arguments->json, "Print JSON"}}),
          [arguments](const Registry& registry) { evaluate(*arguments, registry); }};
}

}  // namespace tensordict::detail
