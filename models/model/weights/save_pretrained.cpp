#include <tensordict/core/io/files.h>
#include <tensordict/core/io/formats.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/data/tokenizer/bpe.h>
#include <tensordict/models/model.h>
#include <tensordict/models/model/weights/pretrained.h>
#include <tensordict/models/modules/transformer/stack.h>

namespace tensordict {
namespace detail {
namespace {

// A bias or a norm's weight that only their layout has gets the value that changes nothing.
TensorDict weights_in_layout(const Transformer& model, const Architecture& architecture) {
  const auto ours = model.named_parameters();
  if (const at::Tensor* bias = ours.find("head.bias"); bias != nullptr && bias->any().item<bool>()) {
    fail<ConfigError>("the head has a bias, which neither GPT-2 nor Llama has; train with tie_head: true, with ",
                      "bias: false, or with head.bias frozen in optimizer.groups");
  }
  TensorDict theirs({}, {});
  for (const WeightLink& link : weight_links(architecture)) {
    const at::Tensor* weight = ours.find(link.name);
    int64_t start = 0;
    for (const auto& [name, sizes] : link.parts) {
      at::Tensor part = weight != nullptr ? weight->detach() : at::full(sizes, name.ends_with("bias") ? 0. : 1.);
      if (link.transposed) part = part.t();
      if (weight != nullptr) part = part.narrow(0, std::exchange(start, start + sizes[0]), sizes[0]);
      theirs.set(name == kTheirHead ? name : body_prefix(architecture) + name, part.to(at::kCPU, at::kFloat));
    }
  }
  return theirs;
}

}  // namespace
}  // namespace detail

void save_pretrained(const Model& model, const std::filesystem::path& folder) {
  using namespace detail;
  const Transformer* transformer = as_transformer(*model.module);
  if (transformer == nullptr) {
    fail<ConfigError>("a Hugging Face folder needs a model that is one transformer; export others to an .onnx file");
  }
  std::map<std::string, Json> files;
  if (model.tokenizer) files = tokenizer_files(*model.tokenizer);
  Json config = write_architecture(transformer->options(), files.empty() || has_qwen2_rules(files["tokenizer.json"]));
  const TensorDict weights = weights_in_layout(*transformer, read_architecture(config));
  config["dtype"] = "float32";
  config["bos_token_id"] = nullptr;
  config["eos_token_id"] = files.empty() ? Json() : files["generation_config.json"].value("eos_token_id", Json());
  files["config.json"] = std::move(config);

  namespace fs = std::filesystem;
  if (std::error_code error; fs::exists(folder, error) && !(fs::is_directory(folder) && fs::is_empty(folder, error))) {
    fail<IoError>(folder.string(), " is there already; name a new or an empty folder");
  }
  Scratch scratch(folder, Scratch::Sort::Folder);
  for (const auto& [name, fields] : files) write_file(scratch.path() / name, fields.dump(2) + '\n');
  write_safetensors(weights, scratch.path() / "model.safetensors");
  scratch.publish();
}

}  // namespace tensordict
