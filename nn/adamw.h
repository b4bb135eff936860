#pragma once

#include <tensordict/core/tensordict.h>

#include <vector>

namespace tensordict {

struct AdamWOptions {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  /// Applies only to parameters of two or more dimensions, so not to biases and norms.
  double weight_decay = 0.01;
};

/// AdamW that clips and updates each parameter in one pass over its memory.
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

  /// The moments and step counts, shared and not copied, with batch size []. Has the same keys before the first step.
  TensorDict state() const;
  /// Copies in what `state` gave for like parameters, or throws and changes nothing.
  void load_state(const TensorDict& state);

 private:
  struct Slot {
    at::Tensor parameter;
    at::Tensor exp_avg;
    at::Tensor exp_avg_sq;
    at::Tensor step;
  };

  std::vector<Slot> slots_;
  AdamWOptions options_;
};

}  // namespace tensordict
