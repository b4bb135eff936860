#pragma once

// Turns the sections of a config into objects.

#include <tensordict/models/config/pipeline/builder.h>
#include <tensordict/models/config/pipeline/steps.h>
#include <tensordict/models/dataset.h>
#include <tensordict/models/model/weights/origin.h>

namespace tensordict::detail {

struct AssemblerOptions {
  Warn warn{};
  /// The data is there to score a trained model, so it need not have the very shapes of `inputs`.
  bool scoring = false;
  bool all_held_out = false;  // as in DataConfig
  /// Of the trained model, if that reads text: its vocabulary, and its resolved config, whose `inputs` size its
  /// weights.
  std::shared_ptr<const Tokenizer> tokenizer{};
  std::string trained_config{};
  std::string schema{};  // of the trained model, as in DataConfig
};

/// Builds each section once, when it is first asked for, and reports its unknown fields. Weights are drawn from
/// LibTorch's default generator.
class Assembler {
 public:
  /// Reports unknown sections, unless `train.algorithm` may read them.
  Assembler(Config root, const Registry& registry, AssemblerOptions options = {});

  const Config& root() const { return root_; }
  const Registry& registry() const { return *registry_; }

  /// Ask for it before the model, since the inputs are then the data's, once the declared ones agree with them.
  const std::shared_ptr<DataSource>& data();
  bool has_data() const { return data_ != nullptr; }
  /// Gives the inputs in place of the data.
  void set_inputs(Specs given);
  /// Opens the data if nothing else tells them.
  const Specs& inputs();

  ModulePtr model();
  ModulePtr loss();
  /// The modules of `train.metrics`. Each sees what the model and the loss wrote, and writes under its name.
  std::vector<ModulePtr> metrics();
  /// For further modules, which see what the earlier ones wrote.
  Builder& builder();

  /// Throws for a section that nothing has read or built, and for unknown fields in those that an algorithm read.
  void check_all_used() const;
  /// Warns of results that the modules built so far write and lose.
  void warn_of_lost_keys();
  /// The config with an `inputs` section, so that the model can be built without the data.
  std::string resolved_yaml();

 private:
  /// Has data that is given as it was stored take the form that most modules expect. False if nothing changes.
  bool adapt_data();

  Config root_;
  const Registry* registry_;
  AssemblerOptions options_;
  std::optional<Specs> inputs_;
  Specs trained_inputs_;
  std::shared_ptr<DataSource> data_;
  std::optional<Builder> builder_;
  ModulePtr model_;
  ModulePtr loss_;
  bool has_metrics_ = false;
};

/// How to build a model that takes the weights of `trained`, if any, and reads its data as they did.
inline AssemblerOptions as_trained(const std::optional<Origin>& trained, const Registry& registry) {
  const Checkpoint* saved = trained ? trained->checkpoint() : nullptr;
  AssemblerOptions how{.scoring = true, .tokenizer = trained ? trained->tokenizer(registry) : nullptr};
  if (how.tokenizer && saved != nullptr) how.trained_config = saved->config;
  if (saved != nullptr) how.schema = saved->schema;
  return how;
}

/// A table with each step's keys, shapes and parameter count. The first step is the model.
std::string outline_table(std::span<const BuiltStep> steps);

/// A Graphviz drawing of which step hands which key to which.
std::string outline_dot(const Specs& inputs, std::span<const BuiltStep> steps);

}  // namespace tensordict::detail
