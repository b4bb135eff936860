#pragma once

#include <tensordict/core/tensordict.h>

#include <vector>

namespace tensordict {

namespace detail {
/// What AdamW remembers of one parameter.
struct Moments {
  at::Tensor exp_avg;     ///< Laid out as the parameter is.
  at::Tensor exp_avg_sq;  ///< Likewise.
  at::Tensor step;        ///< float32 [], on the parameter's device.
};
}  // namespace detail

struct AdamWOptions {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  /// Applies only to parameters of two or more dimensions, so not to biases and norms.
  double weight_decay = 0.01;
};

/// AdamW that clips and updates each parameter in one pass over its memory. For schedules, groups of weights, SGD or
/// Muon, use `Optimizer`, which runs one of these for each group.
class AdamW {
 public:
  /// Move the parameters to their device first. One that is listed twice counts once.
  /// Throws ConfigError if an option is out of range.
  explicit AdamW(std::vector<at::Tensor> parameters, AdamWOptions options = {});

  void set_lr(double lr);
  /// Drops every gradient.
  void zero_grad();
  /// Updates the parameters that have a gradient, clipped to a joint norm of `max_grad_norm` if that is positive.
  /// Returns the norm before clipping, taken in float32 at least, and changes nothing if it is not finite.
  /// Autograd sees the update as a change in place.
  double step(double max_grad_norm = 0);
  /// The update alone, for gradients that are clipped together with others: they count as divided by `divisor`, if that
  /// is above 1. Never waits for an accelerator.
  void update(double divisor);

  /// The moments and step counts, shared and not copied, with batch size []. Has the same keys before the first step.
  TensorDict state() const;
  /// Copies in what `state` gave for like parameters, or throws and changes nothing.
  void load_state(const TensorDict& state);

 private:
  std::vector<at::Tensor> parameters_;
  std::vector<detail::Moments> moments_;
  AdamWOptions options_;
};

}  // namespace tensordict
