#pragma once

// Turns the sections of a config into objects.

#include <tensordict/models/registry.h>

namespace tensordict::detail {

struct Assembly {
  Specs inputs;                      // from `data`, checked against `inputs` if both are there
  Specs outputs;                     // every entry after the model has run
  std::shared_ptr<DataSource> data;  // null unless asked for or needed for the inputs
  ModulePtr model;
  ModulePtr loss;  // null unless asked for
};

enum class Purpose : std::uint8_t {
  Inference,  // Only the model. The data is opened only if `inputs` is left out; the other sections are passed over.
  Training,   // `data` and `loss` too, which must be there.
};

/// Reports unknown fields in the sections that it builds, and unknown sections. `train` and `optimizer` are the
/// trainer's to read. Weights are drawn from LibTorch's default generator.
Assembly assemble(const Config& root, const Registry& registry, Purpose purpose);

/// `to_yaml(root)` with an `inputs` section that holds `inputs`, so that the model can be built without the data.
std::string resolved_yaml(const Config& root, const Specs& inputs);

}  // namespace tensordict::detail
