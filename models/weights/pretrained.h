#pragma once

// Folders that hold a Hugging Face GPT-2 model.

#include <tensordict/core/tensordict.h>

#include <filesystem>

namespace tensordict::detail {

/// A config's `model` section, as YAML text, for this project's Transformer with the folder's architecture.
/// It states the vocabulary size and the context. Throws IoError for another architecture.
std::string pretrained_model_yaml(const std::filesystem::path& folder);

/// The folder's weights as a state dict of that model.
TensorDict pretrained_weights(const std::filesystem::path& folder);

}  // namespace tensordict::detail
