// Shows check_gpt2.py what the command line does not: token ids, logits and the time spent decoding.
// Usage: gpt2_probe CONFIG MODEL_FOLDER INPUT OUTPUT, where CONFIG is a path to write to.

#include <tensordict/core/io.h>
#include <tensordict/core/io/files.h>
#include <tensordict/models/registry.h>
#include <tensordict/models/text/pretrained.h>
#include <tensordict/models/transformer/decode.h>
#include <tensordict/nn/state.h>

#include <chrono>
#include <iostream>
#include <span>

namespace tensordict {
namespace {

void probe(const char* config, const char* folder, const TensorDict& input, const char* output_path) {
  const at::NoGradGuard no_grad;
  TensorDict output({}, {});
  const detail::TokenizerPtr tokenizer = detail::pretrained_tokenizer(folder);
  for (const auto& [key, value] : input.get_tensordict("texts").items()) {
    const at::Tensor& bytes = value.tensor();
    const std::string text(bytes.const_data_ptr<uint8_t>(), bytes.const_data_ptr<uint8_t>() + bytes.numel());
    output.set(Key("ids") / key, at::tensor(tokenizer->encode(text), at::kLong));
  }

  detail::write_file(config, detail::pretrained_model_yaml(folder) + "inputs: {tokens: {shape: [1], dtype: int64}}\n");
  const ModulePtr model = load_pipeline(config);
  load_state_dict(*model, detail::pretrained_weights(folder));
  model->eval();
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
  if (arguments.size() != 5) throw tensordict::Error("usage: gpt2_probe CONFIG MODEL_FOLDER INPUT OUTPUT");
  tensordict::probe(arguments[1], arguments[2], tensordict::load(arguments[3]).flatten_keys().unflatten_keys(),
                    arguments[4]);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
