#pragma once

// Turns the sections of a config into objects.

#include <tensordict/models/config/pipeline/builder.h>
#include <tensordict/models/dataset.h>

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

}  // namespace tensordict::detail
