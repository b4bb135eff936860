// Double deep Q-learning.

#include <tensordict/core/support/message.h>
#include <tensordict/models/network.h>
#include <tensordict/models/rl/agents/off_policy.h>

#include <cmath>

namespace tensordict {
namespace detail {
namespace {

at::Tensor value_of(const at::Tensor& values, const at::Tensor& choice) {
  return values.gather(-1, choice.unsqueeze(-1)).squeeze(-1);
}

class Dqn final : public OffPolicyAgent {
 public:
  Dqn(ModulePtr model, const rl::EnvironmentFactory& make, const rl::DqnOptions& options, const TrainOptions& train)
      : OffPolicyAgent(std::move(model), discrete(Environments(make)), /*samples=*/false, options.off_policy, train),
        options_(options),
        chooser_(make_chooser(), accelerated_),
        target_(make_target(), accelerated_),
        objective_(make_objective(adopt_loss("loss", options.loss, std::make_shared<rl::DqnLoss>()))) {
    optimize(this->model()->named_parameters());
  }

 private:
  static Environments discrete(Environments environments) {
    require_single("DQN", environments.training->actions());
    if (environments.training->actions().is_discrete()) return environments;
    fail<ConfigError>("DQN needs discrete actions, and this environment's are continuous; use SAC or PPO");
  }

  double epsilon(double done) const override {
    return done < options_.exploration ? std::lerp(1.0, options_.final_epsilon, done / options_.exploration)
                                       : options_.final_epsilon;
  }

  const Key& values_key() const { return policy_.parameters()[0]; }

  /// Writes the best `action` that is allowed, and the `discount` again: 0 if there is none.
  ModulePtr make_chooser() const {
    Keys read = policy_.masks();
    read.push_back(values_key());
    const ModulePtr part = part_for(model(), read, {"discount"});
    read.emplace_back("discount");
    const Keys written{Key("action"), Key("discount")};
    const auto choose = [key = values_key(), masks = policy_.masks()](TensorDict& td) {
      const at::Tensor values = masked(td.get(key), td, masks);
      td.set("action", values.argmax(-1));
      if (!masks.empty()) td.set("discount", at::where(values.amax(-1) > -INFINITY, td.get("discount"), 0));
    };
    return chained({part, pure_step("BestAction", read, written, choose)}, written);
  }

  ModulePtr make_target() const {
    const Keys given{"action", "reward", "discount"};
    Keys read = given;
    read.push_back(values_key());
    const auto aim = [key = values_key()](TensorDict& td) {
      td.set("q_target", bootstrapped(td, value_of(td.get(key), td.get("action"))));
    };
    return chained({part_for(model(), policy_.parameters(), given), pure_step("QTarget", read, {"q_target"}, aim)},
                   {"q_target"});
  }

  Objective make_objective(const ModulePtr& loss) const {
    Keys provided = replayed_keys();
    provided.emplace_back("q_value");
    const auto take = [key = values_key()](TensorDict& td) {
      td.set("q_value", value_of(td.get(key), td.get("action")));
    };
    return make_value_objective(
        {part_for(model(), with_keys_of(*loss, provided, policy_.parameters()), replayed_keys()),
         pure_step("QValue", Keys{values_key(), Key("action")}, {"q_value"}, take)},
        "q_value", loss, {{"q_value", "q_value"}});
  }

  // The network picks the next action, and the target says what that is worth.
  TensorDict update(const TrainStep& step, const Replayed& batch) override {
    const TensorDict best = chooser_.predict(batch.next.copy());
    const TensorDict next = batch.next.copy().set("action", best.get("action")).set("discount", best.get("discount"));
    optimizer().zero_grad();
    const TensorDict outputs =
        objective_.backward(batch.now.copy().set("q_target", target_.forward(next).get("q_target")));
    norms_.push_back(optimizer().update(step));
    return outputs;
  }

  Metrics take_means(const TrainStep& step) override {
    Metrics metrics = objective_.take_means();
    for (const double norm : norms_) metrics["grad_norm"] += norm / static_cast<double>(norms_.size());
    norms_.clear();
    metrics["epsilon"] = epsilon(static_cast<double>(step.index()) / static_cast<double>(step.steps()));
    return metrics;
  }

  std::vector<std::vector<std::string>> fallbacks() const override {
    return {chooser_.fallbacks(), target_.fallbacks(), objective_.fallbacks()};
  }

  void move_targets(double share) override { target_.follow(share); }

  TensorDict learnt() const override { return TensorDict({{"target", target_.state()}}, {}); }

  void load_learnt(const TensorDict& state) override { target_.load_state(state.get_tensordict("target")); }

  rl::DqnOptions options_;
  AgentPass chooser_;
  TargetNetwork target_;
  Objective objective_;
  std::vector<double> norms_;  // of the gradients of this step
};

}  // namespace
}  // namespace detail

std::shared_ptr<Algorithm> rl::make_dqn(ModulePtr model, const EnvironmentFactory& make_environment,
                                        const DqnOptions& options, const TrainOptions& train) {
  check_fields(detail::kAlgorithmSection, detail::dqn_fields, options);
  return std::make_shared<detail::Dqn>(std::move(model), make_environment, options, train);
}

}  // namespace tensordict
