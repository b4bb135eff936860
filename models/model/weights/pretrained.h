#pragma once

// Folders that hold a Hugging Face GPT-2, Llama or Qwen2 model.

#include <tensordict/core/tensordict.h>

#include <filesystem>

namespace tensordict::detail {

/// A config's `model` section, as YAML text, for this project's Transformer with the folder's architecture.
/// It states the vocabulary size and the context. Throws IoError for another architecture.
std::string pretrained_model_yaml(const std::filesystem::path& folder);

/// The folder's weights as a state dict of that model: contiguous, float32, and in memory of their own. With `mapped`,
/// the matrices keep a dtype of 16 bits, and stay in their files where those have them as the model needs them.
TensorDict pretrained_weights(const std::filesystem::path& folder, bool mapped = false);

}  // namespace tensordict::detail
