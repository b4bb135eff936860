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
  std::string prompts;
  int64_t max_tokens = 0;
  std::optional<double> temperature;
  std::optional<int64_t> top_k;
  int64_t seed = 0;
  bool plain = false;
  std::string device = "cpu";
};

GenerateOptions generate_options(const GenerateArguments& arguments) {
  constexpr int64_t kMostTokens = 1'000'000;
  const double temperature = arguments.temperature.value_or(0);
  if (!(temperature >= 0 && std::isfinite(temperature))) {
    fail<ConfigError>("--temperature must be 0 or more, not ", temperature);
  }
  if (arguments.top_k.value_or(0) < 0) fail<ConfigError>("--top-k must be 0 or more, not ", *arguments.top_k);
  if (arguments.max_tokens < 0 || arguments.max_tokens > kMostTokens) {
    fail<ConfigError>("--max-tokens must be from 1 to ", kMostTokens, ", not ", arguments.max_tokens);
  }
  return {.max_tokens = arguments.max_tokens > 0 ? std::optional(arguments.max_tokens) : std::nullopt,
          .temperature = arguments.temperature,
          .top_k = arguments.top_k,
          .generator = at::detail::createCPUGenerator(static_cast<std::uint64_t>(arguments.seed)),
          .plain = arguments.plain,
          .device = find_device(arguments.device),
          .warn = log_warning};
}

/// With line breaks and backslashes written as in C.
std::string on_one_line(const std::string& text) {
  std::string line;
  for (const char byte : text) {
    if (byte == '\n' || byte == '\r' || byte == '\\') line += '\\';
    line += byte == '\n' ? 'n' : byte == '\r' ? 'r' : byte;
  }
  return line;
}

void print_generated(const GenerateArguments& arguments, const Registry& registry) {
  const bool from_file = !arguments.prompts.empty();
  if (from_file && !arguments.prompt.empty()) fail<ConfigError>("give --prompt or --prompts, not both");
  if (!from_file && arguments.prompt.empty()) {
    fail<ConfigError>("--prompt is empty or missing; give a text, or --prompts with a file of them");
  }
  const GenerateOptions options = generate_options(arguments);
  const std::vector<std::string> prompts = from_file ? read_prompts(arguments.prompts) : std::vector{arguments.prompt};
  const Model model = open_model(arguments.model, {.warn = log_warning}, registry);
  if (!model.trained)
    fail<ConfigError>(arguments.model, " is a config without weights; give the run that was trained from it");
  const std::vector<std::string> texts =
      from_file ? generate_each(model, prompts, options) : std::vector{generate(model, prompts[0], options)};
  for (std::size_t i = 0; i < texts.size(); ++i) {
    const std::string text = rewrites_text(model) ? texts[i] : prompts[i] + texts[i];
    std::cout << (from_file ? on_one_line(text) : text) << '\n';
  }
}

}  // namespace

Command generate_command() {
  const auto arguments = std::make_shared<GenerateArguments>();
  return {
      "generate",
      "Rewrite or continue a text with a trained Transformer",
      "generate runs/transformer --prompt \"25 December 2026\"",
      {{"model", &arguments->model, "A run folder, a checkpoint, or a Hugging Face GPT-2 folder", true},
       {"--prompt", &arguments->prompt, "The text to rewrite or continue"},
       {"--prompts", &arguments->prompts, "A file with a prompt on each line; prints one line for each"},
       {"--max-tokens", &arguments->max_tokens, "The most tokens to add (default: 200, or the longest target)"},
       {"--temperature", &arguments->temperature, "Sample at this temperature (default: 0, greedy; 1 with --top-k)"},
       {"--top-k", &arguments->top_k, "Sample among only this many of the likeliest tokens"},
       {"--seed", &arguments->seed, "The seed for sampling (default: 0)"},
       {"--plain", &arguments->plain, "Ignore a Hugging Face generation config, but for its stop tokens"},
       {"--device", &arguments->device, "cpu, cuda or cuda:N"}},
      [arguments](const Registry& registry) { print_generated(*arguments, registry); }};
}

}  // namespace tensordict::detail
