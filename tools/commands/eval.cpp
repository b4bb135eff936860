#include <tensordict/models/runs.h>
#include <tensordict/tools/commands/model_arguments.h>

#include <iostream>

namespace tensordict::detail {
namespace {

struct EvalArguments : ModelArguments {
  bool json = false;
};

void evaluate(const EvalArguments& arguments, const Registry& registry) {
  const Recipe recipe = arguments.recipe(registry);
  use_threads(recipe.threads());
  Metrics metrics = recipe.evaluate();
  if (arguments.json) {
    std::cout << to_json(metrics);
    return;
  }
  if (const auto rows = metrics.extract("rows")) std::cout << static_cast<int64_t>(rows.mapped()) << " rows: ";
  std::cout << describe_evaluation(metrics) << '\n';
}

}  // namespace

Command eval_command() {
  const auto arguments = std::make_shared<EvalArguments>();
  return {"eval", "Score a trained model on its held-out data, or on all of a test file",
          "eval runs/actor_critic data.path=test.safetensors --json",
          arguments->with_all("data.path=TEST_FILE", {{"--json", &arguments->json, "Print JSON"}}),
          [arguments](const Registry& registry) { evaluate(*arguments, registry); }};
}

}  // namespace tensordict::detail
