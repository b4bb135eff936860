#pragma once

#include <tensordict/nn/module.h>

namespace tensordict::detail {

/// Is told of every module that its thread runs, while it is `current`.
class ModuleWatcher {
 public:
  static inline thread_local ModuleWatcher* current = nullptr;

  virtual ~ModuleWatcher() = default;
  /// `step` is the module's name in the sequence that runs it, or null.
  virtual void enter(const TensorDictModule& module, const std::string* step) = 0;
  /// Also called if the module throws, so `td` may lack its outputs.
  virtual void leave(const TensorDictModule& module, const TensorDict& td) = 0;
};

/// Without its namespaces.
std::string class_name(const torch::nn::Module& module);

}  // namespace tensordict::detail
