#pragma once

// What PPO, SAC and DQN minimise unless they are given another loss. Each writes `loss`, one number for each row, from
// entries that its algorithm provides: docs/agents.md lists them. The means of any further outputs are logged.

#include <tensordict/nn/module.h>

namespace tensordict::rl {

struct PpoLossOptions {
  double clip = 0.2;  ///< How far from 1 a ratio of probabilities is still rewarded.
  double value_weight = 0.5;
  double entropy_weight = 0;

  bool operator==(const PpoLossOptions&) const = default;
};

/// The clipped objective, with the value's squared error and the entropy. Reads `log_prob`, `old_log_prob`, `entropy`,
/// `advantage`, `value` and `return`, and also writes `policy_loss`, `value_loss`, `approx_kl` and `clip_fraction`.
class PpoLoss : public TensorDictModule {
 public:
  /// Throws ConfigError for an option that is negative or not finite.
  explicit PpoLoss(const PpoLossOptions& options = {});
  bool pure() const override { return typeid(*this) == typeid(PpoLoss); }

 protected:
  void compute(TensorDict& td) override;
  ModulePtr rebuild(Cloner& cloner) const override;

 private:
  PpoLossOptions options_;
};

/// Half the sum of the squared errors of `q_values`, [..., critics], against `q_target`.
class SacCriticLoss : public TensorDictModule {
 public:
  SacCriticLoss() : TensorDictModule(Keys{Key("q_values"), Key("q_target")}, {"loss"}) {}
  bool pure() const override { return typeid(*this) == typeid(SacCriticLoss); }

 protected:
  void compute(TensorDict& td) override;
  ModulePtr rebuild(Cloner& cloner) const override;
};

/// `temperature * log_prob - q_value`.
class SacActorLoss : public TensorDictModule {
 public:
  SacActorLoss() : TensorDictModule({"temperature", "log_prob", "q_value"}, {"loss"}) {}
  bool pure() const override { return typeid(*this) == typeid(SacActorLoss); }

 protected:
  void compute(TensorDict& td) override;
  ModulePtr rebuild(Cloner& cloner) const override;
};

/// Huber's loss of `q_value` against `q_target`, which is linear beyond an error of 1.
class DqnLoss : public TensorDictModule {
 public:
  DqnLoss() : TensorDictModule(Keys{Key("q_value"), Key("q_target")}, {"loss"}) {}
  bool pure() const override { return typeid(*this) == typeid(DqnLoss); }

 protected:
  void compute(TensorDict& td) override;
  ModulePtr rebuild(Cloner& cloner) const override;
};

}  // namespace tensordict::rl
