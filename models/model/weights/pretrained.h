#pragma once

// Folders that hold a Hugging Face GPT-2, Llama or Qwen2 model.

#include <tensordict/core/io/json.h>
#include <tensordict/core/tensordict.h>
#include <tensordict/models/transformer.h>

#include <filesystem>
#include <map>
#include <string>

namespace tensordict::detail {

struct Architecture {
  bool is_gpt2 = false;  ///< or else Llama, of which Qwen2 differs only in its biases
  /// A config's `model` section. It states the vocabulary size and the context.
  nlohmann::ordered_json model;
};

/// Throws IoError, naming the field, for one that changes the result and is not supported.
Architecture read_architecture(Json config);

/// The config.json of a model that can compute the same. It has every bias that the options have, and maybe more.
/// Throws ConfigError, naming the option, if there is none.
Json write_architecture(const TransformerOptions& options, bool may_be_qwen2);

constexpr const char* kTheirHead = "lm_head.weight";

struct StoredPart {
  std::string name;            ///< without `body_prefix`
  std::vector<int64_t> sizes;  ///< as stored
};

struct WeightLink {
  std::string name;
  std::vector<StoredPart> parts;  ///< one below the other
  bool transposed = false;
};

/// The first is the table of tokens, and an untied head is the last.
std::vector<WeightLink> weight_links(const Architecture& architecture);

/// What the names of all but the head start with, in a model that has one.
inline std::string body_prefix(const Architecture& architecture) {
  return architecture.is_gpt2 ? "transformer." : "model.";
}

/// Whether a Hugging Face folder has a model.safetensors, or an index of several such files.
bool has_stored_weights(const std::filesystem::path& folder);

/// Their tensors, mapped from the files, by name. A name that starts with `prefix` loses it.
std::map<std::string, at::Tensor> read_stored_weights(const std::filesystem::path& folder, const std::string& prefix);

/// Gives the memory of such a tensor back to the system, while others keep its file mapped. It must not be read again.
void release_pages(const at::Tensor& stored);

/// A config's `model` section, as YAML text, for this project's Transformer with the folder's architecture.
/// It states the vocabulary size and the context. Throws IoError for another architecture.
std::string pretrained_model_yaml(const std::filesystem::path& folder);

/// The folder's weights as a state dict of that model: contiguous, float32, and in memory of their own. With `mapped`,
/// the matrices keep a dtype of 16 bits, and stay in their files where those have them as the model needs them.
TensorDict pretrained_weights(const std::filesystem::path& folder, bool mapped = false);

}  // namespace tensordict::detail
