#pragma once

// The record of what a Builder has built.

#include <tensordict/models/config/source.h>
#include <tensordict/nn/module.h>

#include <span>

namespace tensordict::detail {

using Entries = std::vector<std::pair<Key, Spec>>;

/// One module or loss as it was built. Those inside it follow it, one level deeper.
struct BuiltStep {
  std::string name;  // its `name`, or else its position or field
  std::string type;
  std::string path;  // of names, from the section down: "model.trunk.0"
  int depth = 0;
  bool is_loss = false;
  bool is_sequence = false;  // does nothing but run the steps inside it
  bool is_repeat = false;    // the steps directly inside it are copies
  ModulePtr module{};
  Entries inputs{};
  Entries outputs{};
};

/// A step, followed by all that lie inside it.
using StepFamily = std::span<const BuiltStep>;
std::vector<StepFamily> split_families(std::span<const BuiltStep> steps);

/// One message for each key that a step of the model overwrites before anything has read it.
std::vector<std::string> find_overwritten(std::span<const BuiltStep> steps);

/// The entries that `module` reads, of those in `specs`.
Entries inputs_of(const TensorDictModule& module, const Specs& specs);
/// The entries at and below each of `keys`, once each.
Entries entries_at(const Specs& specs, const Keys& keys);

/// The shapes and dtypes of the leaves of a tensordict with one batch dimension.
Specs specs_of(const TensorDict& rows);
std::vector<std::string> dotted_names(const Specs& specs);
/// "[4, 3]", followed by the dtype unless that is float32.
std::string describe(const Spec& spec);

}  // namespace tensordict::detail
