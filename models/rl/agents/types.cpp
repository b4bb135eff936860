// The agents as configs name them.

#include <tensordict/models/config/document.h>
#include <tensordict/models/rl/agents/agent.h>
#include <tensordict/models/rl/tasks.h>

namespace tensordict::detail {
namespace {

/// The loss at that field, or null. It sees the model's outputs, and one number for each row at each of `numbers`.
ModulePtr build_agent_loss(const AlgorithmConfig& config, const char* field, Specs given, const Keys& numbers) {
  if (!config.has(field)) return nullptr;
  for (const Key& key : numbers) given[key] = {};
  return config.build(config.child(field), given);
}

ModulePtr build_ppo_loss(const ModuleConfig& config) {
  return std::make_shared<rl::PpoLoss>(read_fields(config, ppo_loss_fields));
}

template <class Loss>
ModulePtr build_plain_loss(const ModuleConfig& /*config*/) {
  return std::make_shared<Loss>();
}

/// The `env` section, and a model for it. `single` names an algorithm that needs `require_single`.
struct AgentParts {
  explicit AgentParts(const AlgorithmConfig& config, const char* single = nullptr) : train(config.options()) {
    const auto make = [&config] { return config.registry().make<rl::Environment>(config.root().child("env")); };
    const std::shared_ptr<rl::Environment> environment = make();
    actions = environment->actions();
    if (single != nullptr) require_single(single, actions);
    Specs inputs = rl::offered_specs(*environment);
    if (config.root().section("inputs").has("is_init")) inputs["is_init"] = {.dtype = at::kBool};
    model = config.model(inputs, rl::inferred_fields(actions));
    make_environment = [make, first = environment]() mutable { return first ? std::exchange(first, nullptr) : make(); };
    // Saved runs may have this field, which came before `train.accelerate`.
    train.accelerate = config.get<bool>("fuse", true) && train.accelerate;
  }

  ModulePtr model;
  rl::EnvironmentFactory make_environment;
  rl::ActionSpace actions;
  TrainOptions train;
};

std::shared_ptr<Algorithm> build_ppo(const AlgorithmConfig& config) {
  rl::PpoOptions options = read_fields(config, ppo_fields);
  const auto [model, make, actions, train] = AgentParts(config);
  Specs taken;
  for (const rl::ActionLeaf& leaf : actions.leaves()) taken.emplace(sample_key(leaf), leaf.space.spec());
  options.loss = build_agent_loss(config, "loss", taken,
                                  {"log_prob", "entropy", "old_log_prob", "old_value", "advantage", "return"});
  return rl::make_ppo(model, make, options, train);
}

std::shared_ptr<Algorithm> build_sac(const AlgorithmConfig& config) {
  rl::SacOptions options = read_fields(config, sac_fields);
  const Config critic = config.has("critic")
                            ? config.child("critic")
                            : parse_config("critic: {type: value_head, in_keys: [obs, action], hidden: [256, 256]}",
                                           "the default of train.algorithm")
                                  .child("critic");
  const auto [model, make, actions, train] = AgentParts(config, "SAC");
  const ModuleList critics{config.build(critic), config.build(critic)};
  const Specs judged{{"action", actions.spec()}, {"q_values", {{std::ssize(critics)}}}};
  options.critic_loss = build_agent_loss(config, "critic_loss", judged, Keys{Key("q_value"), Key("q_target")});
  options.actor_loss = build_agent_loss(config, "actor_loss", judged, {"q_value", "log_prob", "temperature"});
  return rl::make_sac(model, critics, make, options, train);
}

std::shared_ptr<Algorithm> build_dqn(const AlgorithmConfig& config) {
  rl::DqnOptions options = read_fields(config, dqn_fields);
  const auto [model, make, actions, train] = AgentParts(config, "DQN");
  options.loss = build_agent_loss(config, "loss", actions.specs(), Keys{Key("q_value"), Key("q_target")});
  return rl::make_dqn(model, make, options, train);
}

}  // namespace

void register_agents(Registry& registry) {
  registry.add<Algorithm>(
      "ppo", build_ppo,
      {"Proximal policy optimisation. For every [agent](agents.md), `train.batch_size` is the rows of "
       "one update, the schedule moves once a step, and `optimizer.weight_decay` is 0 by default.",
       ppo_fields});
  registry.add<Algorithm>("sac", build_sac,
                          {"Soft actor-critic, an [agent](agents.md) for continuous actions.", sac_fields});
  registry.add<Algorithm>("dqn", build_dqn, {"Double DQN, an [agent](agents.md) for discrete actions.", dqn_fields});
  registry.add_loss("ppo_loss", build_ppo_loss,
                    {"The loss of `ppo`, for a sum with terms of your own. Its keys are those that the "
                     "[algorithm gives](agents.md#a-loss-of-your-own).",
                     ppo_loss_fields});
  const TypeInfo others{
      "The losses of `dqn` and `sac`, on the keys that [those give](agents.md#a-loss-of-your-own): Huber's loss of "
      "`q_value` against `q_target`; half the sum of the squared errors of `q_values` against it; and `temperature` × "
      "`log_prob` − `q_value`."};
  registry.add_loss("dqn_loss", build_plain_loss<rl::DqnLoss>, others);
  registry.add_loss("sac_critic_loss", build_plain_loss<rl::SacCriticLoss>, others);
  registry.add_loss("sac_actor_loss", build_plain_loss<rl::SacActorLoss>, others);
}

}  // namespace tensordict::detail

tensordict::InferredFields tensordict::rl::inferred_fields(const ActionSpace& actions) {
  InferredFields fields;
  for (const ActionLeaf& leaf : actions.leaves()) {
    const ActionSpace& space = leaf.space;
    if (space.several.empty()) {
      fields[leaf.under("actions").str()] = {static_cast<double>(space.width())};
    } else {
      fields[leaf.under("actions").str() + "[]"].assign(space.several.begin(), space.several.end());
    }
    if (space.is_discrete()) continue;
    fields[leaf.under("low").str()].assign(space.low.begin(), space.low.end());
    fields[leaf.under("high").str()].assign(space.high.begin(), space.high.end());
  }
  return fields;
}
