// Soft actor-critic, with a temperature that is learnt.

#include <tensordict/core/support/message.h>
#include <tensordict/models/modules/batch_statistics.h>
#include <tensordict/models/modules/flat.h>
#include <tensordict/models/modules/heads.h>
#include <tensordict/models/network.h>
#include <tensordict/models/rl/agents/critics.h>
#include <tensordict/models/rl/agents/off_policy.h>
#include <tensordict/nn/optim/state.h>
#include <tensordict/nn/sequential.h>
#include <tensordict/nn/state.h>

#include <c10/util/ScopeExit.h>

#include <cmath>

namespace tensordict {
namespace detail {
namespace {

/// Writes the weight of the entropy for each row: `temperature`, without a gradient, and `log_temperature`, with one.
class Temperature final : public TensorDictModule {
 public:
  Temperature(double initial, bool learns, at::Device device)
      : TensorDictModule({}, Keys{Key("temperature"), Key("log_temperature")}),
        logarithm(register_parameter("logarithm",
                                     at::full({1}, std::log(initial), at::dtype(at::kFloat).device(device)), learns)) {}
  bool pure() const override { return true; }

  at::Tensor logarithm;

 private:
  void compute(TensorDict& td) override {
    td.set("temperature", logarithm.detach().exp().expand(td.batch_size()));
    td.set("log_temperature", logarithm.expand(td.batch_size()));
  }
};

/// Writes the `action` from -1 to 1 that standard normal `action_noise` gives, and its `log_prob`.
ModulePtr make_squashed_sample(const Keys& keys) {
  const auto squash = [keys](TensorDict& td) {
    const TanhNormal distribution(td.get(keys[0]), td.get(keys[1]), -1, 1, /*validate=*/false);
    const auto [action, log_prob] = distribution.squash(distribution.base().draw_from(td.get("action_noise")));
    td.set("action", action).set("log_prob", log_prob.sum(-1));
  };
  return pure_step("SquashedSample", {keys[0], keys[1], "action_noise"}, Keys{Key("action"), Key("log_prob")}, squash);
}

class Sac final : public OffPolicyAgent {
 public:
  Sac(ModulePtr model, const std::vector<ModulePtr>& critics, const rl::EnvironmentFactory& make,
      const rl::SacOptions& options, const TrainOptions& train)
      : OffPolicyAgent(std::move(model), continuous(Environments(make)), /*samples=*/true, options.off_policy, train),
        target_entropy_(options.target_entropy.value_or(-static_cast<double>(policy_.width()))),
        clips_(train.optimizer.clip > 0),
        centre_(((at::tensor(policy_.high()) + at::tensor(policy_.low())) / 2).to(device_)),
        radius_(((at::tensor(policy_.high()) - at::tensor(policy_.low())) / 2).to(device_)),
        noise_(at::empty({train.batch_size, policy_.width()}, centre_.options())),
        critics_(checked(critics)),
        temperature_(std::make_shared<Temperature>(options.temperature, options.learn_temperature, device_)),
        critic_loss_(adopt_loss("critic_loss", options.critic_loss, std::make_shared<rl::SacCriticLoss>())),
        actor_loss_(adopt_loss("actor_loss", options.actor_loss, std::make_shared<rl::SacActorLoss>())),
        lagged_(make_target()),
        target_(lagged_, accelerated_),
        passes_(make_passes()) {
    // One optimizer serves all three losses, since it passes over the weights that have no gradient.
    Optimizer::Weights weights = this->model()->named_parameters();
    const std::vector<at::Tensor> of_model = weights.values();
    for (std::size_t i = 0; i < critics_.size(); ++i) {
      for (const auto& item : critics_[i]->named_parameters()) {
        weights.insert(c10::str("critics.", i, ".", item.key()), *item);
        if (item->requires_grad() && place_of(*item, of_model) == of_model.size()) of_critics_.push_back(*item);
      }
    }
    weights.insert("log_temperature", temperature_->logarithm);
    optimize(weights);
    for (const ModulePtr& critic : critics_) examine(*fed_by_model(critic), critic_example());
    if (policy_.sampler() == nullptr && !acts_by_tanh()) {
      refusal_ = "SAC needs the model's action to be the tanh of its sample, stretched to the environment's bounds";
    }
  }

 private:
  struct Passes {
    AgentPass explorer;  // what the actor would do next
    Objective critics;
    Objective actor;  // and the temperature
  };

  static Environments continuous(Environments environments) {
    require_single("SAC", environments.training->actions());
    if (!environments.training->actions().is_discrete()) return environments;
    fail<ConfigError>("SAC needs continuous actions, and this environment's are discrete; use DQN or PPO");
  }

  static std::size_t place_of(const at::Tensor& weight, const std::vector<at::Tensor>& weights) {
    return std::ranges::find_if(weights, [&](const at::Tensor& other) { return other.is_same(weight); }) -
           weights.begin();
  }

  /// For a model that samples by itself.
  bool acts_by_tanh() const {
    const TensorDict mode = try_on(model(), policy_.example());
    return ((mode.get("action") - centre_) / radius_).allclose(mode.get("loc").tanh(), 0, 1e-2, /*equal_nan=*/true);
  }

  void check_actor() const {
    if (policy_.sampler() == nullptr) return;
    const ModuleList& tail = policy_.tail();
    const bool only_bounds =
        tail.empty() || (tail.size() == 1 && dynamic_cast<const ActionBounds*>(tail[0].get()) != nullptr);
    if (policy_.sampler()->options().family == Family::TanhNormal && only_bounds) return;
    fail<ConfigError>("SAC needs the action to be the sample of a tanh_normal, as it is");
  }

  TensorDict critic_example() const { return policy_.example().set("action", at::zeros({1, policy_.width()})); }

  ModuleList checked(const ModuleList& critics) const {
    check_actor();
    for (const ModulePtr& critic : critics) {
      if (std::ranges::count(keys_read_by(*critic), Key("action")) == 0)
        fail<ConfigError>("a critic must read \"action\"");
      for (const auto& part : critic->modules()) {
        if (dynamic_cast<const FittedModule*>(part.get()) == nullptr) continue;
        fail<ConfigError>(
            "a critic keeps no statistics; standardize in the model, and have the critic read the result");
      }
      critic->to(device_);
      check_writes("a critic", fed_by_model(critic), "value", 1, critic_example());
    }
    return critics;
  }

  /// `critic`, after the steps of the model that it reads from, such as a normalisation.
  ModulePtr fed_by_model(const ModulePtr& critic, const Keys& given = {"action"}) const {
    return std::make_shared<SequentialTensorDict>(part_for(model(), with_keys_of(*critic, {"action"}), given), critic);
  }

  /// Toward the reward and the soft value of what followed.
  ModulePtr make_target() const {
    const auto aim = [](TensorDict& td) { td.set("q_target", bootstrapped(td, td.get("q_value") + td.get("bonus"))); };
    return chained(
        {fed_by_model(std::make_shared<Critics>(critics_, /*judges=*/false), {"action", "bonus", "reward", "discount"}),
         pure_step("QTarget", {"q_value", "bonus", "reward", "discount"}, {"q_target"}, aim)},
        {"q_target"});
  }

  /// `part` of the model, and then a sample in the units that the critics read.
  ModuleList sampling(const ModulePtr& part) const {
    ModuleList steps{part, make_squashed_sample(policy_.parameters()), temperature_};
    if (!has_first_format()) return steps;
    steps.push_back(pure_step("Stretch", {"action"}, {"action"},
                              [this](TensorDict& td) { td.set("action", td.get("action") * radius_ + centre_); }));
    return steps;
  }

  AgentPass make_explorer() const {
    ModuleList steps = sampling(part_for(model(), policy_.parameters(), {}));
    steps.push_back(pure_step("EntropyBonus", Keys{Key("temperature"), Key("log_prob")}, {"bonus"},
                              [](TensorDict& td) { td.set("bonus", -(td.get("temperature") * td.get("log_prob"))); }));
    return {chained(steps, Keys{Key("action"), Key("bonus")}), accelerated_};
  }

  Objective make_critic_objective() const {
    const auto critics = std::make_shared<Critics>(critics_, /*judges=*/false);
    Keys provided = replayed_keys();
    provided.insert(provided.end(), critics->out_keys().begin(), critics->out_keys().end());
    ModuleList steps{
        part_for(model(), with_keys_of(*critic_loss_, provided, with_keys_of(*critics, {"action"})), replayed_keys())};
    if (!has_first_format()) {
      steps.push_back(pure_step("Shrink", {"action"}, {"action"},
                                [this](TensorDict& td) { td.set("action", (td.get("action") - centre_) / radius_); }));
    }
    steps.push_back(critics);
    return make_value_objective(steps, "q_values", critic_loss_, {});
  }

  /// Toward actions that even the most doubtful critic values, and toward the entropy that is wanted.
  Objective make_actor_objective() const {
    const auto critics = std::make_shared<Critics>(critics_, /*judges=*/true);
    const Keys provided{"action", "log_prob", "temperature", "q_value", "q_values"};
    const Keys wanted = with_keys_of(*actor_loss_, provided, with_keys_of(*critics, {"action"}, policy_.parameters()));
    ModuleList steps = sampling(part_for(model(), wanted, {}));
    const Key key = actor_loss_->out_keys()[0];
    const auto add_temperature = [key, target = target_entropy_](TensorDict& td) {
      const at::Tensor entropy = -td.get("log_prob").detach();
      td.set("both_losses", td.get(key).reshape(entropy.sizes()) + td.get("log_temperature") * (entropy - target))
          .set("entropy", entropy);
    };
    steps.insert(steps.end(), {critics, actor_loss_,
                               pure_step("TemperatureLoss", {key, "log_prob", "log_temperature"},
                                         Keys{Key("both_losses"), Key("entropy")}, add_temperature)});
    Keys given = policy_.input_keys();
    given.emplace_back("action_noise");
    return {steps,
            *actor_loss_,
            given,
            {.minimized = "both_losses",
             .logged =
                 {{"policy_loss", key}, {"q_value", "q_value"}, {"entropy", "entropy"}, {"temperature", "temperature"}},
             .accelerated = accelerated_}};
  }

  Passes make_passes() const { return {make_explorer(), make_critic_objective(), make_actor_objective()}; }

  TensorDict with_noise(const TensorDict& rows) const { return rows.copy().set("action_noise", noise_.normal_()); }

  TensorDict update(const TrainStep& step, const Replayed& batch) override {
    const TensorDict tried = passes_.explorer.predict(with_noise(batch.next));
    const TensorDict next = batch.next.copy().set("action", tried.get("action")).set("bonus", tried.get("bonus"));
    optimizer().zero_grad();
    const TensorDict outputs =
        passes_.critics.backward(batch.now.copy().set("q_target", target_.forward(next).get("q_target")));
    optimizer().update(step);
    swap_gradients();
    update_actor(step, batch.now);
    swap_gradients();
    return outputs;
  }

  /// The critics' gradients and the actor's take turns, so that neither's memory is dropped for being unused.
  void swap_gradients() {
    const std::vector<at::Tensor>& weights = optimizer().parameters();
    idle_gradients_.resize(weights.size());
    for (std::size_t i = 0; i < weights.size(); ++i) std::swap(weights[i].mutable_grad(), idle_gradients_[i]);
  }

  void update_actor(const TrainStep& step, const TensorDict& rows) {
    optimizer().zero_grad();
    {
      const auto thaw = c10::make_scope_exit([&] {
        for (const at::Tensor& weight : of_critics_) weight.set_requires_grad(true);
      });
      for (const at::Tensor& weight : of_critics_) weight.set_requires_grad(false);
      passes_.actor.backward(with_noise(rows));
    }
    // The actor's gradients are clipped apart from the temperature's.
    const at::Tensor apart = clips_ ? std::exchange(temperature_->logarithm.mutable_grad(), {}) : at::Tensor();
    optimizer().update(step);
    if (!apart.defined()) return;
    optimizer().zero_grad();
    temperature_->logarithm.mutable_grad() = apart;
    optimizer().update(step);
  }

  Metrics take_means(const TrainStep& /*step*/) override {
    Metrics metrics = passes_.critics.take_means();
    metrics.merge(passes_.actor.take_means());
    return metrics;
  }

  std::vector<std::vector<std::string>> fallbacks() const override {
    return {passes_.explorer.fallbacks(), target_.fallbacks(), passes_.critics.fallbacks(), passes_.actor.fallbacks()};
  }

  void move_targets(double share) override { target_.follow(share); }

  /// For each critic, the lagging weights that its value depends on, which it shares; and batch norms' statistics.
  TensorDict targets() const {
    const TensorDict lagging = target_.state();
    const std::vector<at::Tensor> all = lagged_->parameters();
    TensorDict state({}, {});
    for (std::size_t i = 0; i < critics_.size(); ++i) {
      const std::vector<at::Tensor> own = part_that_writes(fed_by_model(critics_[i]), {"value"})->parameters();
      for (std::size_t k = 0; k < own.size(); ++k) {
        state.set({std::to_string(i), std::to_string(k)}, lagging.get(std::to_string(place_of(own[k], all))));
      }
    }
    for (std::size_t k = 0; k < batch_statistics(*lagged_).size(); ++k) {
      state.set({"statistics", std::to_string(k)}, lagging.get(std::to_string(all.size() + k)));
    }
    return state;
  }

  TensorDict learnt() const override {
    TensorDict state({{"log_temperature", temperature_->logarithm.detach()}, {"targets", targets_.copy()}}, {});
    for (std::size_t i = 0; i < critics_.size(); ++i)
      state.set({"critics", std::to_string(i)}, state_dict(*critics_[i]));
    return state;
  }

  void load_learnt(const TensorDict& state) override {
    temperature_->logarithm.detach().copy_(state.get("log_temperature"));
    for (std::size_t i = 0; i < critics_.size(); ++i) {
      load_state_dict(*critics_[i], state.get_tensordict({"critics", std::to_string(i)}));
    }
    // A run that was saved without lagging statistics went by the batch norms' own.
    TensorDict targets = state.get_tensordict("targets").copy();
    const std::vector<at::Tensor> own =
        targets.contains("statistics") ? std::vector<at::Tensor>() : batch_statistics(*lagged_);
    for (std::size_t k = 0; k < own.size(); ++k) targets.set({"statistics", std::to_string(k)}, own[k]);
    load_optimizer_state("SAC's targets", targets_, targets);
    passes_ = make_passes();  // for the state's format
  }

  double target_entropy_;
  bool clips_;
  at::Tensor centre_;  // of the bounds
  at::Tensor radius_;
  at::Tensor noise_;
  ModuleList critics_;
  std::vector<at::Tensor> of_critics_;  // the trained weights that the model does not share
  std::vector<at::Tensor> idle_gradients_;
  std::shared_ptr<Temperature> temperature_;
  ModulePtr critic_loss_;
  ModulePtr actor_loss_;
  ModulePtr lagged_;
  TargetNetwork target_;
  TensorDict targets_ = targets();
  Passes passes_;
};

}  // namespace
}  // namespace detail

std::shared_ptr<Algorithm> rl::make_sac(ModulePtr model, const std::vector<ModulePtr>& critics,
                                        const EnvironmentFactory& make_environment, const SacOptions& options,
                                        const TrainOptions& train) {
  check_fields(detail::kAlgorithmSection, detail::sac_fields, options);
  if (critics.empty() || std::ranges::count(critics, nullptr) > 0)
    throw ConfigError("SAC needs critics, and none may be null");
  return std::make_shared<detail::Sac>(std::move(model), critics, make_environment, options, train);
}

}  // namespace tensordict
