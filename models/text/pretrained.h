#pragma once

// Folders that hold a Hugging Face GPT-2 model.

#include <tensordict/core/tensordict.h>
#include <tensordict/models/text/tokenizer.h>

#include <filesystem>

namespace tensordict::detail {

/// Whether `folder` looks like a Hugging Face model, of any architecture.
inline bool is_pretrained(const std::filesystem::path& folder) {
  std::error_code ignored;
  return std::filesystem::exists(folder / "config.json", ignored);
}

/// A config's `model` section, as YAML text, for this project's Transformer with the folder's architecture.
/// It states the vocabulary size and the context. Throws IoError for another architecture.
std::string pretrained_model_yaml(const std::filesystem::path& folder);

/// The folder's weights as a state dict of that model.
TensorDict pretrained_weights(const std::filesystem::path& folder);

/// The folder's byte-level BPE.
TokenizerPtr pretrained_tokenizer(const std::filesystem::path& folder);

/// Reads what that tokenizer's `to_json` wrote.
TokenizerPtr bpe_from_json(const std::string& json);

}  // namespace tensordict::detail
