#pragma once

#include <tensordict/models/agents/policy.h>

namespace tensordict::detail {

/// Reparameterised actions of a TanhNormal, whose location and scale are the outputs of a network.
class SquashedSample {
 public:
  /// Throws ConfigError unless that is how the model picks its action.
  SquashedSample(const PolicyLayout& policy, int64_t rows);

  /// Has `action` lie within the bounds of `policy`, or else from -1 to 1, as at first.
  void use_units(const PolicyLayout* policy);
  /// Sets `action` and `log_prob`, with noise from LibTorch's default generator.
  void draw(const Network& actor);
  /// Then sets the actor's gradients, given the loss's by each action and by any log-probability.
  void differentiate(Network& actor, std::span<const float> by_action, float by_log_prob) const;

  at::Tensor action;            ///< [rows, width], within the bounds
  std::vector<float> log_prob;  ///< Of each action as it lies between -1 and 1.

 private:
  std::vector<float> low_;
  std::vector<float> high_;
  at::Tensor noise_;
  std::vector<float> unit_;  // the tanh
};

}  // namespace tensordict::detail
