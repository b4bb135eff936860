#include <tensordict/core/support/message.h>
#include <tensordict/models/inference.h>
#include <tensordict/tools/commands/command.h>
#include <tensordict/tools/progress.h>

#include <ATen/CPUGeneratorImpl.h>

#include <cmath>
#include <iostream>

namespace tensordict::detail {
namespace {

struct GenerateArguments {
  std::string model;
  std::string prompt;
  int64_t max_tokens = 0;
  std::optional<double> temperature;
  int64_t top_k = 0;
  int64_t seed = 0;
  std::string device = "cpu";
};

DecodeOptions decode_options(const GenerateArguments& arguments, int64_t default_tokens) {
  constexpr int64_t kMostTokens = 1'000'000;
  const double temperature = arguments.temperature.value_or(arguments.top_k > 0 ? 1 : 0);
  if (!(temperature >= 0 && std::isfinite(temperature))) {
    fail<ConfigError>("--temperature must be 0 or more, not ", temperature);
  }
  if (arguments.top_k < 0) fail<ConfigError>("--top-k must be 0 or more, not ", arguments.top_k);
  if (arguments.max_tokens < 0 || arguments.max_tokens > kMostTokens) {
    fail<ConfigError>("--max-tokens must be from 1 to ", kMostTokens, ", not ", arguments.max_tokens);
  }
  return {.max_tokens = arguments.max_tokens > 0 ? arguments.max_tokens : default_tokens,
          .temperature = temperature,
          .top_k = arguments.top_k,
          .generator = at::detail::createCPUGenerator(static_cast<std::uint64_t>(arguments.seed))};
}

void print_generated(const GenerateArguments& arguments, const Registry& registry) {
  constexpr int64_t kDefaultTokens = 200;
  if (arguments.prompt.empty()) fail<ConfigError>("--prompt is empty");
  const at::Device device = find_device(arguments.device);
  const Model model = open_model(arguments.model, {.warn = log_warning}, registry);
  if (!model.trained)
    fail<ConfigError>(arguments.model, " is a config without weights; give the run that was trained from it");
  const bool rewrites = rewrites_text(model);
  const DecodeOptions options =
      decode_options(arguments, rewrites ? model.inputs.at("tokens").shape.back() : kDefaultTokens);
  const std::string text = generate(model, arguments.prompt, options, device);
  std::cout << (rewrites ? "" : arguments.prompt) << text << '\n';
}

}  // namespace

Command generate_command() {
  const auto arguments = std::make_shared<GenerateArguments>();
  return {
      "generate",
      "Rewrite or continue a text with a trained Transformer",
      "generate runs/transformer --prompt \"25 December 2026\"",
      {{"model", &arguments->model, "A run folder, a checkpoint, or a Hugging Face GPT-2 folder", true},
       {"--prompt", &arguments->prompt, "The text to rewrite or continue", true},
       {"--max-tokens", &arguments->max_tokens, "The most tokens to add (default: 200, or the longest target)"},
       {"--temperature", &arguments->temperature, "Sample at this temperature (default: 0, greedy; 1 with --top-k)"},
       {"--top-k", &arguments->top_k, "Sample among only this many of the likeliest tokens"},
       {"--seed", &arguments->seed, "The seed for sampling (default: 0)"},
       {"--device", &arguments->device, "cpu, cuda or cuda:N"}},
      [arguments](const Registry& registry) { print_generated(*arguments, registry); }};
}

}  // namespace tensordict::detail
