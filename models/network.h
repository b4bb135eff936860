#pragma once

#include <tensordict/nn/module.h>

#include <memory>
#include <optional>
#include <span>

namespace tensordict {

struct NetworkOptions {
  /// An input whose gradient is wanted, as a critic's action is.
  std::optional<Key> input{};
  /// False for autograd in every case.
  bool fuse = true;
};

/// The part of a module that writes some outputs, for an algorithm that works out its loss over plain floats.
///
/// Where that part is made of `Mlp`, `Standardize`, `concat` and the steps of the built-in actors and critics, in
/// float32 on the CPU, it runs fused: on the calling thread, with no autograd and, after the first time, no allocation.
/// Steps without weights may come before those. Any other module, on any device, runs through autograd, with the same
/// results up to rounding. It follows changes of the weights that autograd would see.
class Network {
 public:
  /// Throws KeyError if `module` does not write one of the `outputs`.
  Network(const ModulePtr& module, const Keys& outputs, const NetworkOptions& options = {});
  Network(Network&&) noexcept;
  Network& operator=(Network&&) noexcept;
  ~Network();

  /// Computes the outputs, in the module's mode, and zeroes their gradients. `batch` stays as it is, and its tensors
  /// must not change until the way back.
  void forward(const TensorDict& batch);
  /// Computes the outputs in evaluation mode, with no way back.
  void predict(const TensorDict& batch);
  /// The output of that place in `outputs`, in row-major order on the CPU, until the next `forward` or `predict`.
  std::span<const float> output(std::size_t place = 0) const;

  /// Where to write the loss's gradient by that output. These three throw Error unless they follow a `forward`, and
  /// each `forward` has one way back.
  std::span<float> gradient(std::size_t place = 0);
  /// Adds to the gradient of each weight, as `Tensor::backward` does.
  void backward();
  /// Returns the gradient by `options.input` instead, and leaves those of the weights alone.
  std::span<const float> backward_to_input();

  /// Whether the latest `forward` or `predict` ran fused.
  bool is_fused() const;

 private:
  friend class TargetNetwork;
  struct State;

  explicit Network(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

/// A network with a lagging copy of the module's parameters. Buffers, such as the statistics of `Standardize`, are the
/// module's own. The module need not be one that can be cloned.
class TargetNetwork {
 public:
  /// Copies the parameters that the outputs depend on; move them to their device first.
  TargetNetwork(const ModulePtr& module, const Keys& outputs, const NetworkOptions& options = {});

  /// As `Network`'s.
  void predict(const TensorDict& batch) { network_.predict(batch); }
  std::span<const float> output(std::size_t place = 0) const { return network_.output(place); }

  /// Moves the copy by this share of the way to the module's parameters.
  void follow(double share = 1);

  /// The copy, which is shared, with batch size [].
  TensorDict state() const;
  /// Copies in what `state` gave for a like module, or throws and changes nothing.
  void load_state(const TensorDict& state);

 private:
  Network network_;
};

}  // namespace tensordict
