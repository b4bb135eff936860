// Soft actor-critic, with a temperature that is learnt.

#include <tensordict/core/support/message.h>
#include <tensordict/models/agents/off_policy.h>
#include <tensordict/models/agents/squashed_sample.h>
#include <tensordict/models/modules/flat.h>
#include <tensordict/models/support/raw.h>
#include <tensordict/models/train/options.h>
#include <tensordict/nn/sequential.h>
#include <tensordict/nn/state.h>

#include <cmath>
#include <numeric>

namespace tensordict {
namespace detail {
namespace {

/// `critic`, after the steps of `model` that it reads from, such as a normalisation.
ModulePtr fed_by(const ModulePtr& model, const ModulePtr& critic) {
  Keys fed = keys_read_by(*critic);
  if (std::erase(fed, Key("action")) == 0) fail<ConfigError>("a critic must read \"action\"");
  std::erase_if(fed, [&](const Key& key) { return !writes(*model, key); });
  for (const auto& part : critic->modules()) {
    if (dynamic_cast<const FittedModule*>(part.get()) == nullptr) continue;
    fail<ConfigError>("a critic keeps no statistics; standardize in the model, and have the critic read the result");
  }
  return fed.empty() ? critic : std::make_shared<SequentialTensorDict>(part_that_writes(model, fed), critic);
}

class Sac final : public OffPolicyAgent {
 public:
  Sac(ModulePtr model, const std::vector<ModulePtr>& critics, const rl::EnvironmentFactory& make,
      const rl::SacOptions& options, const TrainOptions& train)
      : OffPolicyAgent(std::move(model), continuous(Environments(make)), /*samples=*/true, options.off_policy, train),
        target_entropy_(options.target_entropy.value_or(-static_cast<double>(policy_.width()))),
        sample_(policy_, train.batch_size),
        actor_(this->model(), policy_.parameters(), {.fuse = options.off_policy.fuse}),
        critics_(make_critics(critics, options.off_policy.fuse, device_for(train, this->model().get()))),
        log_temperature_(
            at::full({1}, std::log(options.temperature), at::kFloat).requires_grad_(options.learn_temperature)),
        by_log_temperature_(at::zeros({1}, at::kFloat)) {
    optimize(weights());
  }

 private:
  struct Critic {
    ModulePtr module;
    Network network;
    TargetNetwork target;
  };

  static Environments continuous(Environments environments) {
    if (!environments.training->actions().is_discrete()) return environments;
    fail<ConfigError>("SAC needs continuous actions, and this environment's are discrete; use DQN or PPO");
  }

  std::vector<Critic> make_critics(const std::vector<ModulePtr>& modules, bool fuse, at::Device device) const {
    std::vector<Critic> critics;
    for (const ModulePtr& module : modules) {
      module->to(device);
      const ModulePtr whole = fed_by(model(), module);
      check_writes("a critic", whole, "value", 1, policy_.example().set("action", at::zeros({1, policy_.width()})));
      critics.push_back({module, Network(whole, {"value"}, {.input = "action", .fuse = fuse}),
                         TargetNetwork(whole, {"value"}, {.fuse = fuse})});
    }
    return critics;
  }

  /// One optimizer serves all three losses, since it passes over the weights that have no gradient.
  Optimizer::Weights weights() const {
    Optimizer::Weights weights = model()->named_parameters();
    for (std::size_t i = 0; i < critics_.size(); ++i) {
      for (const auto& item : critics_[i].module->named_parameters()) {
        weights.insert(c10::str("critics.", i, ".", item.key()), *item);
      }
    }
    weights.insert("log_temperature", log_temperature_);
    return weights;
  }

  void update(const TrainStep& step, const Replayed& batch, Metrics& sums) override {
    const float temperature = std::exp(floats_in(log_temperature_)[0]);
    sums["value_loss"] += update_critics(step, batch, temperature);
    sums["policy_loss"] += update_actor(step, batch, temperature);
    const double entropy = -mean_of(sample_.log_prob);
    if (log_temperature_.requires_grad()) {
      optimizer().zero_grad();
      floats_in(by_log_temperature_)[0] = static_cast<float>(entropy - target_entropy_);
      log_temperature_.mutable_grad() = by_log_temperature_;
      optimizer().update(step);
    }
    sums["q_value"] += mean_of(least_);
    sums["entropy"] += entropy;
    sums["temperature"] += temperature;
    sums["lr"] += optimizer().rate(step.index(), step.steps());
  }

  /// Toward the reward and the soft value of what followed. The loss is half the sum of the mean squared errors.
  double update_critics(const TrainStep& step, const Replayed& batch, float temperature) {
    const std::size_t rows = batch.reward.size();
    actor_.predict(batch.next);
    sample_.draw(actor_);
    const TensorDict next = batch.next.copy().set("action", sample_.action);
    least_.assign(rows, INFINITY);
    for (Critic& critic : critics_) {
      critic.target.predict(next);
      std::ranges::transform(critic.target.output(), least_, least_.begin(), std::ranges::min);
    }

    TensorDict taken = batch.now.copy();
    if (!has_first_format()) {
      const std::span<const float> given = floats_in(batch.now.get("action"));
      for (std::size_t i = 0; i < given.size(); ++i) {
        const float low = policy_.low()[i % policy_.width()];
        const float high = policy_.high()[i % policy_.width()];
        floats_in(taken_)[i] = (given[i] - (high + low) / 2) / ((high - low) / 2);
      }
      taken.set("action", taken_);
    }
    const std::span<float> errors = floats_in(batch.error);
    std::ranges::fill(errors, 0.F);
    double loss = 0;
    optimizer().zero_grad();
    for (Critic& critic : critics_) {
      critic.network.forward(taken);
      const std::span<const float> value = critic.network.output();
      const std::span<float> by_value = critic.network.gradient();
      for (std::size_t i = 0; i < rows; ++i) {
        const float goal = batch.reward[i] + batch.discount[i] * (least_[i] - temperature * sample_.log_prob[i]);
        const float error = value[i] - goal;
        by_value[i] = error * batch.share[i];
        loss += error * by_value[i] / 2;
        errors[i] = std::max(errors[i], std::abs(error));
      }
      critic.network.backward();
    }
    optimizer().update(step);
    return loss;
  }

  /// Toward actions that even the most doubtful critic values, and toward entropy.
  double update_actor(const TrainStep& step, const Replayed& batch, float temperature) {
    const std::size_t rows = batch.reward.size();
    const float share = 1 / static_cast<float>(rows);
    actor_.forward(batch.now);
    sample_.draw(actor_);
    const TensorDict tried = batch.now.copy().set("action", sample_.action);
    doubter_.resize(rows);
    for (Critic& critic : critics_) {
      critic.network.forward(tried);
      const std::span<const float> value = critic.network.output();
      for (std::size_t i = 0; i < rows; ++i) {
        if (&critic != critics_.data() && value[i] >= least_[i]) continue;
        least_[i] = value[i];
        doubter_[i] = &critic;
      }
    }

    by_action_.assign(sample_.action.numel(), 0);
    for (Critic& critic : critics_) {
      const std::span<float> by_value = critic.network.gradient();
      for (std::size_t i = 0; i < rows; ++i) by_value[i] = doubter_[i] == &critic ? -share : 0;
      std::ranges::transform(critic.network.backward_to_input(), by_action_, by_action_.begin(), std::plus());
    }
    sample_.differentiate(actor_, by_action_, temperature * share);
    optimizer().zero_grad();
    actor_.backward();
    optimizer().update(step);
    return temperature * mean_of(sample_.log_prob) - mean_of(least_);
  }

  static double mean_of(const std::vector<float>& values) {
    return std::reduce(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
  }

  void move_targets(double share) override {
    for (Critic& critic : critics_) critic.target.follow(share);
  }

  TensorDict learnt() const override {
    TensorDict state({{"log_temperature", log_temperature_.detach()}}, {});
    for (std::size_t i = 0; i < critics_.size(); ++i) {
      state.set({"critics", std::to_string(i)}, state_dict(*critics_[i].module));
      state.set({"targets", std::to_string(i)}, critics_[i].target.state());
    }
    return state;
  }

  void load_learnt(const TensorDict& state) override {
    sample_.use_units(has_first_format() ? &policy_ : nullptr);
    log_temperature_.detach().copy_(state.get("log_temperature"));
    for (std::size_t i = 0; i < critics_.size(); ++i) {
      load_state_dict(*critics_[i].module, state.get_tensordict({"critics", std::to_string(i)}));
      critics_[i].target.load_state(state.get_tensordict({"targets", std::to_string(i)}));
    }
  }

  double target_entropy_;
  SquashedSample sample_;
  at::Tensor taken_ = at::empty_like(sample_.action);  // from -1 to 1
  Network actor_;
  std::vector<Critic> critics_;
  at::Tensor log_temperature_;  // on the CPU
  at::Tensor by_log_temperature_;
  // For each row of the present batch: the least of the critics' values, and whose that is.
  std::vector<float> least_;
  std::vector<const Critic*> doubter_;
  std::vector<float> by_action_;
};

}  // namespace
}  // namespace detail

std::shared_ptr<Algorithm> rl::make_sac(ModulePtr model, const std::vector<ModulePtr>& critics,
                                        const EnvironmentFactory& make_environment, const SacOptions& options,
                                        const TrainOptions& train) {
  const detail::Ranges check{detail::kAlgorithmSection};
  check.within("temperature", options.temperature, 1e-12, 1e6);
  check.within("target_entropy", options.target_entropy.value_or(0), -1e6, 1e6);
  if (critics.empty() || std::ranges::count(critics, nullptr) > 0)
    throw ConfigError("SAC needs critics, and none may be null");
  return std::make_shared<detail::Sac>(std::move(model), critics, make_environment, options, train);
}

}  // namespace tensordict
