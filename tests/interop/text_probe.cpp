// Shows the checks of language models what the command line does not: token ids, logits and the time spent decoding.
// Usage: text_probe MODEL_FOLDER INPUT OUTPUT

#include <tensordict/core/io.h>
#include <tensordict/models/model.h>
#include <tensordict/models/transformer/decode.h>

#include <chrono>
#include <iostream>
#include <span>

namespace tensordict {
namespace {

void probe(const char* folder, const TensorDict& input, const char* output_path) {
  const at::NoGradGuard no_grad;
  TensorDict output({}, {});
  const Model opened = open_model(folder, {.map_weights = input.contains("mapped")});
  const ModulePtr& model = opened.module;
  for (const auto& [key, value] : input.get_tensordict("texts").items()) {
    const at::Tensor& bytes = value.tensor();
    const std::string text(bytes.const_data_ptr<uint8_t>(), bytes.const_data_ptr<uint8_t>() + bytes.numel());
    output.set(Key("ids") / key, at::tensor(opened.tokenizer->encode(text), at::kLong));
  }

  output.set("logits", model->forward(TensorDict({{"tokens", input.get("passage")}}, {1})).get("logits"));

  const TensorDict prompt({{"tokens", input.get("prompt")}}, {1});
  const DecodeOptions options{.max_tokens = input.get("max_tokens").item<int64_t>()};
  output.set("greedy", decode(*model, prompt, options));
  const auto start = std::chrono::steady_clock::now();
  decode(*model, prompt, options);
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  output.set("seconds", at::scalar_tensor(elapsed.count()));
  save(output, output_path);
}

}  // namespace
}  // namespace tensordict

int main(int argc, char** argv) try {
  const std::span arguments(argv, argc);
  if (arguments.size() != 4) throw tensordict::Error("usage: text_probe MODEL_FOLDER INPUT OUTPUT");
  tensordict::probe(arguments[1], tensordict::load(arguments[2]).flatten_keys().unflatten_keys(), arguments[3]);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
