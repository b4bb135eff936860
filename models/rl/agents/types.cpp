// The agents as configs name them.

#include <tensordict/models/config/document.h>
#include <tensordict/models/rl/agents/agent.h>
#include <tensordict/models/rl/agents/types.h>
#include <tensordict/models/train/options.h>

namespace tensordict::detail {
namespace {

/// Overwrites options with the fields that a section gives.
struct OptionReader {
  const Config* section;

  template <class T>
  const OptionReader& operator()(const char* field, T& value) const {
    value = section->get<T>(field, value);
    return *this;
  }
};

rl::OffPolicyOptions read_off_policy(const Config& config) {
  rl::OffPolicyOptions options;
  const OptionReader read{&config};
  read("rollout", options.rollout)("updates", options.updates)("rounds", options.rounds)("warmup", options.warmup);
  read("capacity", options.capacity)("gamma", options.gamma)("n_step", options.n_step);
  read("priority_alpha", options.priority_alpha)("priority_beta", options.priority_beta);
  read("tau", options.tau)("target_every", options.target_every)("normalize_reward", options.normalize_reward);
  read("eval_episodes", options.eval_episodes);
  return options;
}

/// The loss at that field, or null. It sees the model's outputs, and one number for each row at each of `numbers`.
ModulePtr build_agent_loss(const AlgorithmConfig& config, const char* field, Specs given, const Keys& numbers) {
  if (!config.has(field)) return nullptr;
  for (const Key& key : numbers) given[key] = {};
  return config.build(config.child(field), given);
}

rl::PpoLossOptions read_ppo_loss(const Config& config) {
  rl::PpoLossOptions options;
  OptionReader{&config}("clip", options.clip)("value_weight", options.value_weight)("entropy_weight",
                                                                                    options.entropy_weight);
  return options;
}

ModulePtr build_ppo_loss(const ModuleConfig& config) {
  try {
    return std::make_shared<rl::PpoLoss>(read_ppo_loss(config));
  } catch (const OptionError& error) {
    error.rethrow_in(config);
  }
}

template <class Loss>
ModulePtr build_plain_loss(const ModuleConfig& /*config*/) {
  return std::make_shared<Loss>();
}

/// Builds the `env` section and a model for it, calls `make` with both, and gives its errors their places.
template <class Make>
std::shared_ptr<Algorithm> build_agent(const AlgorithmConfig& config, const Make& make) {
  const auto make_environment = [&] { return config.registry().make<rl::Environment>(config.root().child("env")); };
  std::shared_ptr<rl::Environment> first = make_environment();
  Specs inputs = first->specs();
  if (config.root().section("inputs").has("is_init")) inputs["is_init"] = {.dtype = at::kBool};
  const ModulePtr model = config.model(inputs, rl::inferred_fields(first->actions()));
  TrainOptions train = config.options();
  // Saved runs may have this field, which came before `train.accelerate`.
  train.accelerate = config.get<bool>("fuse", true) && train.accelerate;
  const Spec action = first->actions().spec();
  try {
    return make(model, [&] { return first ? std::exchange(first, nullptr) : make_environment(); }, action, train);
  } catch (const OptionError& error) {
    error.rethrow_in(error.section == kAlgorithmSection ? Config(config) : config.root().section(error.section));
  }
}

std::shared_ptr<Algorithm> build_ppo(const AlgorithmConfig& config) {
  rl::PpoOptions options;
  const OptionReader read{&config};
  read("rollout", options.rollout)("epochs", options.epochs)("gamma", options.gamma)("lambda", options.lambda);
  read("clip", options.clip)("value_weight", options.value_weight)("entropy_weight", options.entropy_weight);
  read("normalize_advantage", options.normalize_advantage)("normalize_reward", options.normalize_reward);
  read("sequence_length", options.sequence_length)("eval_episodes", options.eval_episodes);
  return build_agent(config, [&](const ModulePtr& model, const rl::EnvironmentFactory& make, const Spec& action,
                                 const TrainOptions& train) {
    options.loss = build_agent_loss(config, "loss", {{action.classes > 0 ? "action" : "raw_action", action}},
                                    {"log_prob", "entropy", "old_log_prob", "old_value", "advantage", "return"});
    return rl::make_ppo(model, make, options, train);
  });
}

std::shared_ptr<Algorithm> build_sac(const AlgorithmConfig& config) {
  rl::SacOptions options{.off_policy = read_off_policy(config)};
  OptionReader{&config}("temperature", options.temperature)("learn_temperature", options.learn_temperature);
  if (config.has("target_entropy")) options.target_entropy = config.get<double>("target_entropy");
  const Config critic = config.has("critic")
                            ? config.child("critic")
                            : parse_config("critic: {type: value_head, in_keys: [obs, action], hidden: [256, 256]}",
                                           "the default of train.algorithm")
                                  .child("critic");
  return build_agent(config, [&](const ModulePtr& model, const rl::EnvironmentFactory& make, const Spec& action,
                                 const TrainOptions& train) {
    const ModuleList critics{config.build(critic), config.build(critic)};
    const Specs judged{{"action", action}, {"q_values", {{std::ssize(critics)}}}};
    options.critic_loss = build_agent_loss(config, "critic_loss", judged, Keys{Key("q_value"), Key("q_target")});
    options.actor_loss = build_agent_loss(config, "actor_loss", judged, {"q_value", "log_prob", "temperature"});
    return rl::make_sac(model, critics, make, options, train);
  });
}

std::shared_ptr<Algorithm> build_dqn(const AlgorithmConfig& config) {
  rl::DqnOptions options{.off_policy = read_off_policy(config)};
  OptionReader{&config}("final_epsilon", options.final_epsilon)("exploration", options.exploration);
  return build_agent(config, [&](const ModulePtr& model, const rl::EnvironmentFactory& make, const Spec& action,
                                 const TrainOptions& train) {
    options.loss = build_agent_loss(config, "loss", {{"action", action}}, Keys{Key("q_value"), Key("q_target")});
    return rl::make_dqn(model, make, options, train);
  });
}

}  // namespace

void register_agents(Registry& registry) {
  registry.add<Algorithm>("ppo", build_ppo).add<Algorithm>("sac", build_sac).add<Algorithm>("dqn", build_dqn);
  registry.add_loss("ppo_loss", build_ppo_loss).add_loss("dqn_loss", build_plain_loss<rl::DqnLoss>);
  registry.add_loss("sac_critic_loss", build_plain_loss<rl::SacCriticLoss>);
  registry.add_loss("sac_actor_loss", build_plain_loss<rl::SacActorLoss>);
}

}  // namespace tensordict::detail

tensordict::InferredFields tensordict::rl::inferred_fields(const ActionSpace& actions) {
  if (actions.is_discrete()) return {{"actions", {static_cast<double>(actions.choices)}}};
  return {{"actions", {static_cast<double>(actions.low.size())}},
          {"low", {actions.low.begin(), actions.low.end()}},
          {"high", {actions.high.begin(), actions.high.end()}}};
}
