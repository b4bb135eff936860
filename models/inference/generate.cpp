#include <tensordict/core/support/message.h>
#include <tensordict/models/inference.h>
#include <tensordict/models/support/encoding.h>

namespace tensordict {

bool rewrites_text(const Model& model) { return model.inputs.contains("source") && model.inputs.contains("tokens"); }

std::string generate(const Model& model, const std::string& prompt, DecodeOptions options, at::Device device) {
  using detail::fail;
  if (!model.tokenizer) {
    fail<ConfigError>("the model was not trained on text, or its tokenizer is missing; use the run command");
  }
  if (prompt.empty()) fail<ConfigError>("the prompt is empty");
  detail::decode_utf8(prompt, "the prompt");
  const at::Tensor given = at::tensor(model.tokenizer->encode(prompt), at::kLong).unsqueeze(0);
  if (!options.stop_token) options.stop_token = model.tokenizer->end_token();

  TensorDict start({{"tokens", given}}, {1});
  if (rewrites_text(model)) {
    if (const int64_t longest = model.inputs.at("source").shape.back(); given.size(1) > longest) {
      fail<ConfigError>("the prompt has ", given.size(1),
                        " characters, and the longest source in this model's data had ", longest);
    }
    options.max_tokens = std::min(options.max_tokens, model.inputs.at("tokens").shape.back());
    start.set("source", given).set("source_mask", at::ones_like(given, at::kBool));
    start.set("tokens", at::full({1, 1}, model.tokenizer->end_token().value_or(0), at::kLong));
  }

  model.module->to(device);
  const at::Tensor made = decode(*model.module, start.to(device), options).cpu().contiguous();
  std::vector<int64_t> tokens(made.const_data_ptr<int64_t>(), made.const_data_ptr<int64_t>() + made.numel());
  if (options.stop_token) tokens.erase(std::ranges::find(tokens, *options.stop_token), tokens.end());
  return model.tokenizer->decode(tokens);
}

}  // namespace tensordict
