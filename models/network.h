#pragma once

#include <tensordict/nn/module.h>

#include <memory>

namespace tensordict {

/// A module with a lagging copy of its parameters and of its batch norms' statistics. Other buffers, such as those of
/// `Standardize`, are the module's own. The module need not be one that can be cloned.
class TargetNetwork {
 public:
  /// Copies the parameters; move them to their device first. Throws TypeError if `module` is null.
  explicit TargetNetwork(const ModulePtr& module, bool accelerated = true);
  TargetNetwork(TargetNetwork&&) noexcept;
  TargetNetwork& operator=(TargetNetwork&&) noexcept;
  ~TargetNetwork();

  /// A copy of `batch` with what the module writes on the lagging parameters, in evaluation mode and without grad.
  /// They stand in for the module's own meanwhile, so no other thread may use it.
  TensorDict forward(const TensorDict& batch);
  /// Moves the copy by this share of the way to the module's parameters.
  void follow(double share = 1);
  /// As `AcceleratedModule`'s.
  std::vector<std::string> fallbacks() const;

  /// The copy, which is shared, with batch size []. Each key is a parameter's place in `parameters()`; the
  /// statistics follow.
  TensorDict state() const;
  /// Copies in what `state` gave for a like module, or throws and changes nothing.
  void load_state(const TensorDict& state);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tensordict
