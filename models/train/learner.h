#pragma once

#include <tensordict/models/config/assemble.h>
#include <tensordict/models/train/cluster.h>
#include <tensordict/models/train/metrics.h>
#include <tensordict/models/train/settings.h>
#include <tensordict/nn/adamw.h>

namespace tensordict::detail {

/// A model, its loss, data and optimizer: takes steps and evaluates, and touches no file of the run.
///
/// All randomness of a step comes from generators that are seeded from `train.seed` and the step's number. So the
/// seed is the whole random state, and evaluating or resuming cannot change what follows.
class Learner {
 public:
  /// Builds everything that `root` describes, on the device of `settings`.
  Learner(const Config& root, const Registry& registry, const Settings& settings, const Cluster& cluster);

  const Assembly& parts() const { return parts_; }
  int64_t parameter_count() const;

  /// Takes step `index`, counted from 0. `stop` becomes true on every rank if it is on one.
  /// Throws ConfigError, without changing the weights, if the loss or its gradient is not finite.
  StepRecord step(int64_t index, bool& stop);
  /// Fills in the loss over the whole validation set, and the accuracy.
  void evaluate(StepRecord& record);

  TensorDict state() const;
  void load_state(const TensorDict& state);

 private:
  /// The loss of each row.
  at::Tensor row_losses(const TensorDict& batch);
  /// Sums the gradients, `loss` and `stop` over the ranks.
  void combine(double& loss, bool& stop);
  void reseed(int64_t index, std::uint64_t stream);
  void set_training(bool on);

  Settings settings_;
  Cluster cluster_;
  Assembly parts_;
  std::vector<at::Tensor> parameters_;
  AdamW optimizer_;
  at::Generator data_generator_;
  at::Tensor exchanged_;  // the one buffer that ranks sum
};

}  // namespace tensordict::detail
