#pragma once

// Turns the sections of a config into objects.

#include <tensordict/models/registry.h>

namespace tensordict::detail {

/// One module or loss as it was built. Those inside it follow it, one level deeper.
struct BuiltStep {
  std::string name;  // its `name`, or else its position or field
  std::string type;
  int depth = 0;
  bool is_loss = false;
  bool is_sequence = false;  // does nothing but run the steps inside it
  bool is_repeat = false;    // the steps directly inside it are copies
  ModulePtr module{};
  std::vector<std::pair<Key, Spec>> inputs{};
  std::vector<std::pair<Key, Spec>> outputs{};
};

struct Assembly {
  Specs inputs;                      // from `data`, checked against `inputs` if both are there
  Specs outputs;                     // every entry after the model has run
  std::shared_ptr<DataSource> data;  // null unless asked for or needed for the inputs
  ModulePtr model;
  ModulePtr loss;  // null unless asked for
  std::vector<BuiltStep> steps;
  std::string left_out;  // why Purpose::Checking passed over the data and the loss, if it did
};

enum class Purpose : std::uint8_t {
  Inference,  // Only the model. The data is opened only if `inputs` is left out; the other sections are passed over.
  Training,   // `data` and `loss` too, which must be there.
  Checking,   // `data` and `loss` if they are there, unless the data waits for an override and `inputs` is given.
};

/// Reports unknown fields in the sections that it builds, and unknown sections. `train` and `optimizer` are the
/// trainer's to read. Weights are drawn from LibTorch's default generator.
Assembly assemble(const Config& root, const Registry& registry, Purpose purpose);

/// `to_yaml(root)` with an `inputs` section that holds `inputs`, so that the model can be built without the data.
std::string resolved_yaml(const Config& root, const Specs& inputs);

/// The path itself, or the config in it if it is a run folder. Throws ConfigError for any other folder.
std::filesystem::path config_file(const std::filesystem::path& config_or_run);

std::vector<std::string> dotted_names(const Specs& specs);

/// "[4, 3]", followed by the dtype unless that is float32.
std::string describe(const Spec& spec);

}  // namespace tensordict::detail
