#pragma once

#include <tensordict/models/data/tokenizer.h>
#include <tensordict/models/dataset.h>
#include <tensordict/models/registry.h>

namespace tensordict {

/// A module, and what it takes to feed it.
struct Model {
  ModulePtr module;
  Specs inputs;              ///< Every entry that its data has, its targets too.
  TokenizerPtr tokenizer{};  ///< Null unless it was trained on text.
  bool trained = false;      ///< Whether its weights were loaded. It is then in evaluation mode.
  /// The `data` section of its config, if there is one, with the schema that it was trained with.
  std::optional<DataConfig> data{};
};

/// Makes weights from elsewhere fit a model. Both lists go by the stored names.
struct WeightEdits {
  /// Names of weights or of modules to leave out, with the shell's `*`, `?` and `[...]`.
  std::vector<std::string> ignore{};
  /// The start of a name, up to a dot, and what replaces it. Either may be empty. The first that fits is taken.
  std::vector<std::pair<std::string, std::string>> rename{};

  bool empty() const { return ignore.empty() && rename.empty(); }
};

struct OpenOptions {
  std::vector<std::string> overrides{};  ///< Each reads `a.b=value`.
  std::filesystem::path weights{};       ///< In place of the path's own: anything that `read_weights` takes.
  Warn warn{};
  WeightEdits edits{};
  /// Leaves the matrices of a Hugging Face folder in its files, and in 16 bits if they are stored so, which halves the
  /// memory and the time of decoding on the CPU. The arithmetic is still float32. Not for training.
  bool map_weights = false;
};

/// The model of a config, a run folder, a checkpoint file, a `.pt2` file or a Hugging Face folder (GPT-2, Llama or
/// Qwen2), on the CPU. A run that kept its best weights gives those. A config's are drawn from LibTorch's default
/// generator. Throws ConfigError for a mistake in the config, and IoError for a file that cannot be read.
Model open_model(const std::filesystem::path& path, const OpenOptions& options = {},
                 const Registry& registry = Registry::builtin());

/// The state dict in a run folder, a checkpoint file, a Hugging Face folder or any stored tensordict.
TensorDict read_weights(const std::filesystem::path& path);

/// Writes a Transformer of GPT-2's or Llama's layout, in float32, and its tokenizer, as a folder that transformers
/// loads. Throws ConfigError, naming the option, for any other model, and IoError if the folder is there and not empty.
void save_pretrained(const Model& model, const std::filesystem::path& folder);

/// Shares the tensors. Throws KeyError for an edit that fits no weight, or that gives two the same name.
TensorDict edit_weights(const TensorDict& weights, const WeightEdits& edits);

}  // namespace tensordict
