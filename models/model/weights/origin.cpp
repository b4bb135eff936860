#include <tensordict/core/io.h>
#include <tensordict/core/io/formats.h>
#include <tensordict/core/io/json.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/config/document.h>
#include <tensordict/models/config/support/paths.h>
#include <tensordict/models/data/tokenizer/builtin.h>
#include <tensordict/models/exported.h>
#include <tensordict/models/model/exported/module.h>
#include <tensordict/models/model/weights/origin.h>
#include <tensordict/models/model/weights/pretrained.h>
#include <tensordict/nn/state.h>

#include <fstream>

namespace tensordict::detail {
namespace {

namespace fs = std::filesystem;

/// The size of its header takes eight bytes, and the last four are zero, as no four in a row are in a text.
bool is_safetensors(const fs::path& file) {
  if (file.extension() == ".safetensors") return true;
  std::string start(9, '\0');
  std::ifstream(file, std::ios::binary).read(start.data(), std::ssize(start));
  return start.ends_with(std::string_view("\0\0\0\0{", 5));
}

Origin::Sort sort_of(const fs::path& path) {
  std::error_code error;
  const fs::file_status status = fs::status(path, error);
  if (error) fail_on("open", path, error.value());
  if (fs::is_regular_file(status) && is_safetensors(path)) {
    return is_checkpoint(path) ? Origin::Sort::Checkpoint : Origin::Sort::Tensors;
  }
  if (path.extension() == ".npz" && fs::is_regular_file(status)) return Origin::Sort::Tensors;
  if (path.extension() == ".pt2" && fs::is_regular_file(status)) return Origin::Sort::Exported;
  if (fs::is_regular_file(status)) refuse_pickle(path);
  if (!fs::is_directory(status)) return Origin::Sort::Config;
  if (is_there(path / kRunConfig) || is_there(path / kRunCheckpoint)) return Origin::Sort::Run;
  return is_there(path / "config.json") ? Origin::Sort::Pretrained : Origin::Sort::Tensors;
}

std::string fine_tuning_yaml(const fs::path& folder) {
  const std::string quoted = dump_json(fs::absolute(folder).string());
  return c10::str(pretrained_model_yaml(folder), "\ndata: {type: text, context: 128, tokenizer: ", quoted,
                  "}\nloss: {type: cross_entropy, in_keys: [logits, targets]}\n"
                  "optimizer: {lr: 5.0e-5, warmup_steps: 20, clip: 1.0}\n"
                  "train: {steps: 200, batch_size: 4, init: ",
                  quoted, "}\n");
}

}  // namespace

Origin::Origin(fs::path path) : path_(std::move(path)), sort_(sort_of(path_)) {}

Config Origin::config(const std::vector<std::string>& overrides) const {
  if (sort_ == Sort::Config) return load_config(path_, overrides);
  if (sort_ == Sort::Pretrained) return parse_config(fine_tuning_yaml(path_), path_ / "config.json", overrides);
  if (sort_ == Sort::Exported) {
    const Json model{{"model", {{"type", "exported"}, {"path", escape_references(path_.filename().string())}}}};
    return parse_config(dump_json(model), path_, overrides);
  }
  if (sort_ == Sort::Tensors) {
    fail<ConfigError>(path_.string(),
                      fs::is_directory(path_) ? " is a folder without config.yaml" : " holds tensors but no config",
                      "; give a config, a run folder, a checkpoint, a .pt2 file or a Hugging Face folder");
  }
  const fs::path file = sort_ == Sort::Run ? path_ / kRunCheckpoint : path_;
  Config root = sort_ == Sort::Run && is_there(path_ / kRunConfig)
                    ? load_config(path_ / kRunConfig, overrides)
                    : parse_config(checkpoint()->config, file, overrides);
  if (!root.has("model") && is_there(file)) {
    fail<ConfigError>(path_.string(), " was trained from C++, so no config describes its model; build the model, and ",
                      "give it the weights with load_state_dict and read_weights");
  }
  return root;
}

std::optional<Specs> Origin::inputs() const {
  if (sort_ == Sort::Exported) return exported_inputs(pt2::read_program(path_));
  if (sort_ != Sort::Pretrained) return std::nullopt;
  const Config model = config({}).child("model");
  // This is the length of made-up inputs, and the logits of Llama's whole context would take tens of gigabytes.
  constexpr int64_t kLongestExample = 1024;
  const int64_t length = std::min(model.get<int64_t>("context"), kLongestExample);
  return Specs{{"tokens", {{length}, at::kLong, model.get<int64_t>("vocab_size")}}};
}

const Checkpoint* Origin::checkpoint() const {
  if (sort_ != Sort::Run && sort_ != Sort::Checkpoint) return nullptr;
  if (!checkpoint_) {
    checkpoint_ = read_checkpoint(sort_ == Sort::Checkpoint    ? path_
                                  : is_there(path_ / kRunBest) ? path_ / kRunBest
                                                               : path_ / kRunCheckpoint);
  }
  return &*checkpoint_;
}

TensorDict Origin::weights(bool mapped) const {
  if (const Checkpoint* saved = checkpoint()) return saved->tensors.get_tensordict("model");
  if (sort_ == Sort::Pretrained) return pretrained_weights(path_, mapped);
  if (sort_ == Sort::Exported) return state_dict(*load_exported(path_));
  std::vector<std::string> skipped;  // What is not a tensor is no weight, and a missing weight is an error.
  return load(path_, {.skipped = &skipped});
}

TokenizerPtr Origin::tokenizer(const Registry& registry) const {
  if (sort_ == Sort::Pretrained) {
    const auto has = [&](const char* file) { return is_there(path_ / file); };
    return has("tokenizer.json") || has("vocab.json") || has("tokenizer.model") ? pretrained_tokenizer(path_) : nullptr;
  }
  const Checkpoint* saved = checkpoint();
  return saved == nullptr || saved->vocabulary.empty() ? nullptr : tokenizer_from_json(saved->vocabulary, registry);
}

}  // namespace tensordict::detail
