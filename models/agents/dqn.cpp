// Double deep Q-learning.

#include <tensordict/core/support/message.h>
#include <tensordict/models/agents/off_policy.h>
#include <tensordict/models/support/raw.h>
#include <tensordict/models/train/options.h>

#include <cmath>

namespace tensordict {
namespace detail {
namespace {

/// The place of the highest of `values` that is `allowed`, if that is given. Nothing if none is.
std::optional<std::size_t> best_choice(std::span<const float> values, const bool* allowed) {
  std::optional<std::size_t> best;
  for (std::size_t k = 0; k < values.size(); ++k) {
    if ((allowed == nullptr || allowed[k]) && (!best || values[k] > values[*best])) best = k;
  }
  return best;
}

class Dqn final : public OffPolicyAgent {
 public:
  Dqn(ModulePtr model, const rl::EnvironmentFactory& make, const rl::DqnOptions& options, const TrainOptions& train)
      : OffPolicyAgent(std::move(model), discrete(Environments(make)), /*samples=*/false, options.off_policy, train),
        options_(options),
        values_(this->model(), policy_.parameters(), {.fuse = options.off_policy.fuse}),
        target_(this->model(), policy_.parameters(), {.fuse = options.off_policy.fuse}) {
    optimize(this->model()->named_parameters());
  }

 private:
  static Environments discrete(Environments environments) {
    if (environments.training->actions().is_discrete()) return environments;
    fail<ConfigError>("DQN needs discrete actions, and this environment's are continuous; use SAC or PPO");
  }

  double epsilon(double done) const override {
    return done < options_.exploration ? std::lerp(1.0, options_.final_epsilon, done / options_.exploration)
                                       : options_.final_epsilon;
  }

  void update(const TrainStep& step, const Replayed& batch, Metrics& sums) override {
    const std::size_t rows = batch.reward.size();
    const auto choices = static_cast<std::size_t>(policy_.width());

    // The network picks the next action, and the target says what that is worth.
    values_.predict(batch.next);
    target_.predict(batch.next);
    const at::Tensor mask = policy_.mask(batch.next);
    goal_.assign(batch.reward.begin(), batch.reward.end());
    for (std::size_t i = 0; i < rows; ++i) {
      const auto best = best_choice(values_.output().subspan(i * choices, choices),
                                    mask.defined() ? mask.const_data_ptr<bool>() + i * choices : nullptr);
      if (best && batch.discount[i] > 0) goal_[i] += batch.discount[i] * target_.output()[i * choices + *best];
    }

    values_.forward(batch.now);
    const std::span<const float> value = values_.output();
    const std::span<float> by_value = values_.gradient();
    const std::span<float> errors = floats_in(batch.error);
    const auto* const actions = batch.now.get("action").const_data_ptr<int64_t>();
    double loss = 0;
    double mean_value = 0;
    for (std::size_t i = 0; i < rows; ++i) {
      const std::size_t taken = i * choices + actions[i];
      const float error = value[taken] - goal_[i];
      const float slope = std::clamp(error, -1.F, 1.F);
      by_value[taken] = slope * batch.share[i];
      errors[i] = std::abs(error);
      loss += slope * (error - slope / 2) * batch.share[i];
      mean_value += value[taken] / static_cast<double>(rows);
    }
    optimizer().zero_grad();
    values_.backward();
    sums["grad_norm"] += optimizer().update(step);
    sums["value_loss"] += loss;
    sums["q_value"] += mean_value;
    sums["epsilon"] += epsilon(static_cast<double>(step.index()) / static_cast<double>(step.steps()));
    sums["lr"] += optimizer().rate(step.index(), step.steps());
  }

  void move_targets(double share) override { target_.follow(share); }

  TensorDict learnt() const override { return TensorDict({{"target", target_.state()}}, {}); }

  void load_learnt(const TensorDict& state) override { target_.load_state(state.get_tensordict("target")); }

  rl::DqnOptions options_;
  Network values_;
  TargetNetwork target_;
  std::vector<float> goal_;
};

}  // namespace
}  // namespace detail

std::shared_ptr<Algorithm> rl::make_dqn(ModulePtr model, const EnvironmentFactory& make_environment,
                                        const DqnOptions& options, const TrainOptions& train) {
  const detail::Ranges check{detail::kAlgorithmSection};
  check.within("final_epsilon", options.final_epsilon, 0, 1);
  check.within("exploration", options.exploration, 0, 1);
  return std::make_shared<detail::Dqn>(std::move(model), make_environment, options, train);
}

}  // namespace tensordict
