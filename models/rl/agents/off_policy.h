#pragma once

#include <tensordict/models/rl/agents/agent.h>

namespace tensordict::detail {

/// An agent that takes turns at acting and at learning from replayed steps, against targets that lag.
class OffPolicyAgent : public Agent {
 protected:
  /// A batch from the buffer.
  struct Replayed {
    TensorDict now;   // the model's inputs, with `action` and perhaps `weight`
    TensorDict next;  // with `reward`, and the `discount` of its value
  };

  OffPolicyAgent(ModulePtr model, const Environments& environments, bool samples, const rl::OffPolicyOptions& options,
                 const TrainOptions& train);

  /// The share of random actions after the warm-up, when that share of the run is `done`.
  virtual double epsilon(double /*done*/) const { return 0; }
  /// Learns from `batch`, and returns the outputs of the objective that `make_value_objective` gave.
  virtual TensorDict update(const TrainStep& step, const Replayed& batch) = 0;
  /// The means of what the updates since the last call have logged.
  virtual Metrics take_means(const TrainStep& step) = 0;
  /// Has every target follow its network.
  virtual void move_targets(double share) = 0;

  /// What a batch for the values has besides the model's inputs.
  static Keys replayed_keys() { return {"action", "weight", "q_target"}; }
  /// `steps`, which write the `estimates` of `q_target`, and then `loss`, weighted if the rows have priorities.
  Objective make_value_objective(ModuleList steps, const Key& estimates, const ModulePtr& loss,
                                 std::map<std::string, Key> logged) const;

 private:
  Metrics learn(TrainStep& step) final;
  const Replayed& replay();

  rl::OffPolicyOptions options_;
  int64_t rounds_;
  int64_t batch_size_;
  std::optional<TensorDict> stored_;  // what the buffer takes of the collected steps
  std::optional<TensorDict> sample_;
  std::optional<Replayed> batch_;  // views of it
};

/// The reward, and the discounted `worth` of what followed, for a `Replayed::next`. After a termination, that may be
/// NaN.
at::Tensor bootstrapped(const TensorDict& next, const at::Tensor& worth);

}  // namespace tensordict::detail
