#pragma once

#include <tensordict/nn/module.h>

namespace tensordict::detail {

/// The library's way into a module.
struct ModuleAccess {
  /// Computes on a Plain tensordict whose inputs are known to be there, as the step `name` of the running module.
  static void run(TensorDictModule& module, TensorDict& td, const std::string* name);
  static std::string label(const TensorDictModule& module) { return module.label(); }
  static std::weak_ptr<const void> presence(const TensorDictModule& module) { return module.presence_.token; }
  /// Rethrows the current Error, whose message names its module already, so that no module around it adds its own name.
  [[noreturn]] static void rethrow_as_named();
  /// As errors name it at `path`.
  static std::string where(const TensorDictModule& module, const std::string& path);
  /// The innermost module that this thread is running, as errors name it: `step 'actor.net' (MLP(4, 2)): `.
  static std::string running();
};

}  // namespace tensordict::detail
