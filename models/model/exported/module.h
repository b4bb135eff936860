#pragma once

#include <tensordict/models/model/exported/program.h>
#include <tensordict/models/registry.h>

namespace tensordict::detail {

/// Runs a program on a tensordict's rows. Its submodules are Python's, and only hold weights and modes.
class ExportedModule final : public TensorDictModule {
 public:
  /// There is a key for each of the program's inputs and outputs. An out key of `_` drops that output.
  ExportedModule(pt2::Loaded loaded, Keys in_keys, Keys targets);

  bool pure() const override { return true; }
  void to(at::Device device, bool non_blocking = false) override;
  using TensorDictModule::to;

 private:
  void compute(TensorDict& td) override;
  ModulePtr rebuild(Cloner& cloner) const override;
  std::string label() const override;

  std::shared_ptr<const pt2::Program> program_;
  std::vector<at::Tensor> tensors_;
  std::vector<bool> is_registered_;
  std::vector<torch::nn::Module*> layers_;
  Keys targets_;
};

Keys keys_of(const std::vector<pt2::Port>& ports);

/// The inputs that a `.pt2` file was exported on.
Specs exported_inputs(const pt2::Loaded& loaded);

void register_exported(Registry& registry);

}  // namespace tensordict::detail
