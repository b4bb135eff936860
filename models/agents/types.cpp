// The agents as configs name them.

#include <tensordict/models/agents/agent.h>
#include <tensordict/models/agents/types.h>
#include <tensordict/models/config/document.h>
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
  read("eval_episodes", options.eval_episodes)("fuse", options.fuse);
  return options;
}

/// Builds the `env` section and a model for it, calls `make` with both, and gives its errors their places.
template <class Make>
std::shared_ptr<Algorithm> build_agent(const AlgorithmConfig& config, const Make& make) {
  const auto make_environment = [&] { return config.registry().make<rl::Environment>(config.root().child("env")); };
  std::shared_ptr<rl::Environment> first = make_environment();
  Specs inputs = first->specs();
  if (config.root().section("inputs").has("is_init")) inputs["is_init"] = {.dtype = at::kBool};
  const ModulePtr model = config.model(inputs, rl::inferred_fields(first->actions()));
  try {
    return make(model, [&] { return first ? std::exchange(first, nullptr) : make_environment(); });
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
  read("sequence_length", options.sequence_length)("eval_episodes", options.eval_episodes)("fuse", options.fuse);
  return build_agent(config, [&](const ModulePtr& model, const rl::EnvironmentFactory& make) {
    return rl::make_ppo(model, make, options, config.options());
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
  return build_agent(config, [&](const ModulePtr& model, const rl::EnvironmentFactory& make) {
    return rl::make_sac(model, {config.build(critic), config.build(critic)}, make, options, config.options());
  });
}

std::shared_ptr<Algorithm> build_dqn(const AlgorithmConfig& config) {
  rl::DqnOptions options{.off_policy = read_off_policy(config)};
  OptionReader{&config}("final_epsilon", options.final_epsilon)("exploration", options.exploration);
  return build_agent(config, [&](const ModulePtr& model, const rl::EnvironmentFactory& make) {
    return rl::make_dqn(model, make, options, config.options());
  });
}

}  // namespace

void register_agents(Registry& registry) {
  registry.add<Algorithm>("ppo", build_ppo).add<Algorithm>("sac", build_sac).add<Algorithm>("dqn", build_dqn);
}

}  // namespace tensordict::detail

tensordict::InferredFields tensordict::rl::inferred_fields(const ActionSpace& actions) {
  if (actions.is_discrete()) return {{"actions", {static_cast<double>(actions.choices)}}};
  return {{"actions", {static_cast<double>(actions.low.size())}},
          {"low", {actions.low.begin(), actions.low.end()}},
          {"high", {actions.high.begin(), actions.high.end()}}};
}
