#pragma once

#include <tensordict/models/model.h>
#include <tensordict/models/model/weights/checkpoint.h>

namespace tensordict::detail {

/// What a path that is given for a model holds. Nothing else tells the sorts of path apart.
class Origin {
 public:
  enum class Sort : std::uint8_t {
    Config,      // a YAML file
    Run,         // a folder with a config.yaml or a checkpoint
    Checkpoint,  // a run's file by itself
    Pretrained,  // a Hugging Face folder
    Exported,    // a .pt2 file
    Tensors,     // any other stored tensordict
  };

  /// Throws IoError if the path cannot be reached.
  explicit Origin(std::filesystem::path path);

  Sort sort() const { return sort_; }
  /// For a Hugging Face folder, a recipe for fine-tuning it on a text.
  Config config(const std::vector<std::string>& overrides) const;
  /// The inputs, where the config does not declare them and the data is not needed to know them.
  std::optional<Specs> inputs() const;

  /// Null for the sorts that have none. Throws IoError for a run that has not saved one yet.
  const Checkpoint* checkpoint() const;
  /// `mapped` is `OpenOptions::map_weights`.
  TensorDict weights(bool mapped = false) const;
  /// Null without text, or if the tokenizer's type is not in `registry`.
  TokenizerPtr tokenizer(const Registry& registry) const;

 private:
  std::filesystem::path path_;
  Sort sort_;
  mutable std::optional<Checkpoint> checkpoint_;
};

/// For when no weights are loaded.
inline void refuse_edits(const WeightEdits& edits) {
  if (!edits.empty()) throw ConfigError("there are no weights to edit; give them with --weights");
}

/// `edit_weights` for a model that is to be trained, whose own weights are `fresh`: they stand in for those that are
/// ignored. A pattern may also fit only weights of the model, which then need not be stored.
TensorDict edit_initial_weights(const TensorDict& stored, const WeightEdits& edits, const TensorDict& fresh);

}  // namespace tensordict::detail
