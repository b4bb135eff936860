#pragma once

// The two ways in which a Network runs.

#include <tensordict/models/network.h>

namespace tensordict::detail {

/// What a Network computes.
struct NetworkPlan {
  /// The steps that the outputs need.
  ModulePtr module;
  Keys outputs;
  std::optional<Key> input;
  std::vector<at::Tensor> parameters;
  /// If there are any, they stand in for the parameters, and there is no way back.
  std::vector<at::Tensor> copies{};
};

/// The functions are those of Network, which checks their order.
class Passes {
 public:
  virtual ~Passes() = default;

  /// False if it cannot take this batch, or the weights as they are now.
  virtual bool forward(const TensorDict& batch, bool learning) = 0;
  virtual std::span<const float> output(std::size_t place) const = 0;
  virtual std::span<float> gradient(std::size_t place) = 0;
  virtual void backward() = 0;
  virtual std::span<const float> backward_to_input() = 0;
};

/// Takes everything.
std::unique_ptr<Passes> autograd_passes(const NetworkPlan& plan);
/// Null if a step has no fused form, or the build has no kernels.
std::unique_ptr<Passes> fused_passes(const NetworkPlan& plan);

}  // namespace tensordict::detail
