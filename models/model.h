#pragma once

#include <tensordict/models/dataset.h>
#include <tensordict/models/registry.h>
#include <tensordict/models/tokenizer.h>

namespace tensordict {

/// A module, and what it takes to feed it.
struct Model {
  ModulePtr module;
  Specs inputs;              ///< Every entry that its data has, its targets too.
  TokenizerPtr tokenizer{};  ///< Null unless it was trained on text.
  bool trained = false;      ///< Whether its weights were loaded. It is then in evaluation mode.
};

struct OpenOptions {
  std::vector<std::string> overrides{};  ///< Each reads `a.b=value`.
  std::filesystem::path weights{};       ///< In place of the path's own: anything that `read_weights` takes.
  Warn warn{};
};

/// The model of a config, a run folder, a checkpoint file or a Hugging Face GPT-2 folder, on the CPU. A run that kept
/// its best weights gives those. A config's are drawn from LibTorch's default generator.
/// Throws ConfigError for a mistake in the config, and IoError for a file that cannot be read.
Model open_model(const std::filesystem::path& path, const OpenOptions& options = {},
                 const Registry& registry = Registry::builtin());

/// The state dict in a run folder, a checkpoint file, a Hugging Face GPT-2 folder or any stored tensordict.
TensorDict read_weights(const std::filesystem::path& path);

}  // namespace tensordict
