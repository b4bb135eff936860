#include <tensordict/core/support/device.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/config/assemble.h>
#include <tensordict/models/config/document.h>
#include <tensordict/models/text/encoding.h>
#include <tensordict/models/text/pretrained.h>
#include <tensordict/models/train/checkpoint.h>
#include <tensordict/models/train/settings.h>
#include <tensordict/models/transformer/decode.h>
#include <tensordict/nn/state.h>
#include <tensordict/tools/commands/command.h>

#include <ATen/CPUGeneratorImpl.h>

#include <cmath>
#include <iostream>

namespace tensordict::detail {
namespace {

namespace fs = std::filesystem;

struct Request {
  std::string model;
  std::string prompt;
  int64_t max_tokens = 0;
  double temperature = std::numeric_limits<double>::lowest();  // until it is given
  int64_t top_k = 0;
  int64_t seed = 0;
  std::string device = "cpu";
};

struct TextModel {
  Assembly parts;
  TokenizerPtr tokenizer;
};

TextModel open_model(const fs::path& path, const Registry& registry) {
  const bool is_file = fs::is_regular_file(path);
  if (!is_file && !fs::exists(path / kRunConfig) && is_pretrained(path)) {
    const TokenizerPtr tokenizer = pretrained_tokenizer(path);
    const std::string yaml = c10::str(pretrained_model_yaml(path), "\ninputs: {tokens: {shape: [1], dtype: int64}}\n");
    Assembly parts = assemble(parse_config(yaml, path / "config.json"), registry, Purpose::Inference);
    load_state_dict(*parts.model, pretrained_weights(path));
    return {std::move(parts), tokenizer};
  }
  const fs::path file = is_file ? path : path / kRunCheckpoint;
  if (!fs::exists(file)) {
    fail<IoError>("cannot open ", path.string(),
                  fs::exists(path) ? ": it holds neither a run's checkpoint nor a Hugging Face model"
                                   : ": No such file or directory");
  }
  const Checkpoint checkpoint = read_checkpoint(file);
  if (checkpoint.vocabulary.empty()) fail<ConfigError>(path.string(), " was not trained on text; use the run command");
  Assembly parts = assemble(parse_config(checkpoint.config, file), registry, Purpose::Inference);
  load_state_dict(*parts.model, checkpoint.tensors.get_tensordict("model"));
  return {std::move(parts), tokenizer_from_json(checkpoint.vocabulary)};
}

DecodeOptions decode_options(const Request& request, int64_t default_tokens) {
  constexpr int64_t kMostTokens = 1'000'000;
  const bool has_temperature = request.temperature != Request().temperature;
  if (has_temperature && !(request.temperature >= 0 && std::isfinite(request.temperature))) {
    fail<ConfigError>("--temperature must be 0 or more, not ", request.temperature);
  }
  if (request.top_k < 0) fail<ConfigError>("--top-k must be 0 or more, not ", request.top_k);
  if (request.max_tokens < 0 || request.max_tokens > kMostTokens) {
    fail<ConfigError>("--max-tokens must be from 1 to ", kMostTokens, ", not ", request.max_tokens);
  }
  return {.max_tokens = request.max_tokens > 0 ? request.max_tokens : default_tokens,
          .temperature = has_temperature     ? request.temperature
                         : request.top_k > 0 ? 1
                                             : 0,
          .top_k = request.top_k,
          .generator = at::detail::createCPUGenerator(static_cast<std::uint64_t>(request.seed))};
}

void run(const Request& request, const Registry& registry) {
  constexpr int64_t kDefaultTokens = 200;
  if (request.prompt.empty()) fail<ConfigError>("--prompt is empty");
  decode_utf8(request.prompt, "--prompt");
  const at::Device device = parse_device(request.device);
  check_available("--device", device);
  const auto [parts, tokenizer] = open_model(request.model, registry);
  const at::Tensor given = at::tensor(tokenizer->encode(request.prompt), at::kLong).unsqueeze(0);

  const bool translates = parts.inputs.contains("source");
  DecodeOptions options = decode_options(request, translates ? parts.inputs.at("tokens").shape.back() : kDefaultTokens);
  options.stop_token = tokenizer->end_token();
  TensorDict prompt({{"tokens", given}}, {1});
  if (translates) {
    if (const int64_t longest = parts.inputs.at("source").shape.back(); given.size(1) > longest) {
      fail<ConfigError>("the prompt has ", given.size(1),
                        " characters, and the longest source in this model's data had ", longest);
    }
    options.max_tokens = std::min(options.max_tokens, parts.inputs.at("tokens").shape.back());
    prompt.set("source", given).set("source_mask", at::ones_like(given, at::kBool));
    prompt.set("tokens", at::full({1, 1}, options.stop_token.value_or(0), at::kLong));
  }

  const at::NoGradGuard no_grad;
  parts.model->to(device);
  parts.model->eval();
  const at::Tensor made = decode(*parts.model, prompt.to(device), options).cpu().contiguous();
  std::vector<int64_t> tokens(made.const_data_ptr<int64_t>(), made.const_data_ptr<int64_t>() + made.numel());
  if (options.stop_token) tokens.erase(std::ranges::find(tokens, *options.stop_token), tokens.end());
  std::cout << (translates ? "" : request.prompt) << tokenizer->decode(tokens) << '\n';
}

}  // namespace

Command generate_command() {
  const auto request = std::make_shared<Request>();
  return {"generate",
          "Rewrite or continue a text with a trained Transformer",
          "generate runs/transformer --prompt \"25 December 2026\"",
          {{"model", &request->model, "A run folder, or a Hugging Face GPT-2 folder", true},
           {"--prompt", &request->prompt, "The text to rewrite or continue", true},
           {"--max-tokens", &request->max_tokens, "The most tokens to add (default: 200, or the longest target)"},
           {"--temperature", &request->temperature, "Sample at this temperature (default: 0, greedy; 1 with --top-k)"},
           {"--top-k", &request->top_k, "Sample among only this many of the likeliest tokens"},
           {"--seed", &request->seed, "The seed for sampling (default: 0)"},
           {"--device", &request->device, "cpu, cuda or cuda:N"}},
          [request](const Registry& registry) { run(*request, registry); }};
}

}  // namespace tensordict::detail
