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
  std::optional<double> top_p;
  std::vector<std::string> stop;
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
  if (const double share = arguments.top_p.value_or(1); !(share >= 0 && share <= 1)) {
    fail<ConfigError>("--top-p must be from 0 to 1, not ", share);
  }
  if (arguments.max_tokens < 0 || arguments.max_tokens > kMostTokens) {
    fail<ConfigError>("--max-tokens must be from 1 to ", kMostTokens, ", not ", arguments.max_tokens);
  }
  return {.max_tokens = arguments.max_tokens > 0 ? std::optional(arguments.max_tokens) : std::nullopt,
          .temperature = arguments.temperature,
          .top_k = arguments.top_k,
          .generator = at::detail::createCPUGenerator(static_cast<std::uint64_t>(arguments.seed)),
          .plain = arguments.plain,
          .device = find_device(arguments.device),
          .top_p = arguments.top_p,
          .stop = arguments.stop};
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

void print_as_it_comes(const Model& model, const std::string& prompt, GenerateOptions options) {
  // The prompt waits for the first piece, so that nothing is printed if it is refused.
  std::string start = rewrites_text(model) ? "" : prompt;
  options.on_text = [&](const std::string& text) { std::cout << std::exchange(start, {}) << text << std::flush; };
  generate(model, prompt, options);
  std::cout << start << '\n';
}

void print_generated(const GenerateArguments& arguments, const Registry& registry) {
  const bool from_file = !arguments.prompts.empty();
  if (from_file && !arguments.prompt.empty()) fail<ConfigError>("give --prompt or --prompts, not both");
  if (!from_file && arguments.prompt.empty()) {
    fail<ConfigError>("--prompt is empty or missing; give a text, or --prompts with a file of them");
  }
  const GenerateOptions options = generate_options(arguments);
  const std::vector<std::string> prompts = from_file ? read_prompts(arguments.prompts) : std::vector{arguments.prompt};
  const Model model =
      open_model(arguments.model, {.warn = log_warning, .map_weights = options.device.is_cpu()}, registry);
  if (!model.trained)
    fail<ConfigError>(arguments.model, " is a config without weights; give the run that was trained from it");
  if (!from_file) {
    print_as_it_comes(model, arguments.prompt, options);
    return;
  }
  const std::vector<std::string> texts = generate_each(model, prompts, options);
  for (std::size_t i = 0; i < texts.size(); ++i) {
    std::cout << on_one_line(rewrites_text(model) ? texts[i] : prompts[i] + texts[i]) << '\n';
  }
}

}  // namespace

Command generate_command() {
  const auto arguments = std::make_shared<GenerateArguments>();
  return {"generate",
          "Rewrite or continue a text with a trained Transformer",
          "generate runs/transformer --prompt \"25 December 2026\"",
          {{"model", &arguments->model, "A run folder, a checkpoint, or a Hugging Face folder", true},
           {"--prompt", &arguments->prompt, "The text to rewrite or continue"},
           {"--prompts", &arguments->prompts, "A file with a prompt on each line; prints one line for each"},
           {"--max-tokens", &arguments->max_tokens, "The most tokens to add (default: 200, or the longest target)"},
           {"--temperature", &arguments->temperature,
            "Sample at this temperature (default: 0, greedy; 1 with --top-k or --top-p)"},
           {"--top-k", &arguments->top_k, "Sample among only this many of the likeliest tokens"},
           {"--top-p", &arguments->top_p, "Sample among only the likeliest tokens that add up to this probability"},
           {.name = "--stop", .value = &arguments->stop, .help = "The text of a token to stop at", .repeated = true},
           {"--seed", &arguments->seed, "The seed for sampling (default: 0)"},
           {"--plain", &arguments->plain, "Ignore a Hugging Face generation config, but for its stop tokens"},
           {"--device", &arguments->device, "cpu, cuda or cuda:N"}},
          [arguments](const Registry& registry) { print_generated(*arguments, registry); }};
}

}  // namespace tensordict::detail
