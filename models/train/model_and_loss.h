#pragma once

#include <tensordict/models/train.h>
#include <tensordict/models/train/fallback_news.h>
#include <tensordict/models/train/wiring.h>
#include <tensordict/nn/accelerate.h>

namespace tensordict::detail {

/// A model and its loss, which learn as one accelerated module.
class ModelAndLoss {
 public:
  /// The modules are on `device` already. If the batches are forests, the loss sees only the labelled rows, and the
  /// outputs are those.
  ModelAndLoss(ModulePtr model, ModulePtr loss, const TrainOptions& options, at::Device device, bool has_forests);

  /// Runs them eagerly, on a batch that is on any device.
  TensorDict forward(const TensorDict& batch) const;
  /// Adds `share` times the gradient of the batch's mean loss, and returns the outputs. `examines` runs them eagerly
  /// and throws ConfigError for a loss without a gradient; `check_examined` then throws for unregistered weights.
  TensorDict backward(const TensorDict& batch, double share, bool examines);
  /// Call it once those outputs have gone.
  void check_examined();
  /// Throws ShapeError unless the outputs have one loss for each row.
  at::Tensor row_losses(const TensorDict& outputs) const;

 private:
  /// A new tensordict, to which the modules may add.
  TensorDict on_device(const TensorDict& batch) const;
  void tell_of_fallbacks();

  ModulePtr model_;
  ModulePtr loss_;
  at::Device device_;
  bool bfloat16_;
  bool has_forests_;
  Warn warn_;
  std::shared_ptr<AcceleratedModule> fast_;       // null if they run eagerly
  std::shared_ptr<AcceleratedModule> fast_loss_;  // for forests, where `fast_` is the model alone
  FallbackNews news_;
  std::vector<StrayWeights> strays_;
};

[[noreturn]] void fail_unconnected();

}  // namespace tensordict::detail
