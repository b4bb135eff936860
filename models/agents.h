#pragma once

// Algorithms that learn by acting: PPO, SAC and double DQN. docs/agents.md explains them, and docs/reference.md each
// option.
//
// Each takes a model that reads the environment's observations and writes `action`. It uses the `optimizer`,
// `batch_size`, `seed`, `device`, `accelerate` and `ranks` of the TrainOptions, which must be those that its Trainer
// gets, and moves the modules to the device. Each throws ConfigError for an option that is out of range and for a model
// that does not fit the environment. An evaluation gives `return`, the mean of whole episodes in evaluation mode.
//
// A loss of your own stands in for one of rl/agents/losses.h. It may also read what the model reads and writes. The
// optimizer knows its weights by the name of its option, as `loss.NAME`.

#include <tensordict/models/rl/agents/losses.h>
#include <tensordict/models/rl/environment.h>
#include <tensordict/models/train.h>

namespace tensordict::rl {

/// Called twice: for training and for evaluating.
using EnvironmentFactory = std::function<std::shared_ptr<Environment>()>;

/// `actions`, and perhaps `low` and `high`, for the `AlgorithmConfig::model` of an algorithm of your own.
InferredFields inferred_fields(const ActionSpace& actions);

struct PpoOptions {
  int64_t rollout = 128;  ///< Steps of each instance between updates.
  int64_t epochs = 10;    ///< Passes over a rollout.
  double gamma = 0.99;
  double lambda = 0.95;
  double clip = 0.2;  ///< These three are those of the PpoLoss.
  double value_weight = 0.5;
  double entropy_weight = 0;
  bool normalize_advantage = true;  ///< In each batch.
  bool normalize_reward = false;    ///< Divides rewards by the spread of the discounted returns so far.
  int64_t sequence_length = 16;     ///< Through how many steps a recurrent policy's gradient goes.
  int64_t eval_episodes = 100;
  ModulePtr loss{};  ///< In place of the PpoLoss.
};

/// Proximal policy optimisation (Schulman et al., 2017). The model also writes `value`. A step is a rollout and its
/// updates. Each rank has environments of its own, and gives every update a batch of them.
std::shared_ptr<Algorithm> make_ppo(ModulePtr model, const EnvironmentFactory& make_environment,
                                    const PpoOptions& options, const TrainOptions& train);

/// How SAC and DQN act and replay. A round is `rollout` steps of each instance, and then `updates` updates.
struct OffPolicyOptions {
  int64_t rollout = 1;
  int64_t updates = 1;
  int64_t rounds = 0;    ///< In a step, which is what is logged; 0 for as many as fit in 250 frames, or one.
  int64_t warmup = 100;  ///< Frames of random actions before the first update.
  int64_t capacity = 1'000'000;
  double gamma = 0.99;
  int64_t n_step = 1;
  double priority_alpha = 0;   ///< Above 0, rows are drawn by their last error to this power.
  double priority_beta = 0.4;  ///< Rises to 1 in the course of the run.
  double tau = 0.005;          ///< The share by which the targets move,
  int64_t target_every = 1;    ///< after this many updates.
  bool normalize_reward = false;
  int64_t eval_episodes = 100;
};

struct SacOptions {
  OffPolicyOptions off_policy{};
  double temperature = 1;  ///< The weight of the entropy, at the start.
  bool learn_temperature = true;
  /// Of the action as it lies between -1 and 1. Minus the action's width, unless given.
  std::optional<double> target_entropy{};
  ModulePtr critic_loss{};  ///< In place of the SacCriticLoss,
  ModulePtr actor_loss{};   ///< and of the SacActorLoss.
};

/// Soft actor-critic (Haarnoja et al., 2018), for a model whose action is a TanhNormal's. Each critic, of which there
/// are usually two, reads `action` as it lies from -1 to 1, observations and perhaps what the model makes of them, and
/// writes `value`. The optimizer knows their weights as `critics.0.NAME` and so on, and the temperature as
/// `log_temperature`.
std::shared_ptr<Algorithm> make_sac(ModulePtr model, const std::vector<ModulePtr>& critics,
                                    const EnvironmentFactory& make_environment, const SacOptions& options,
                                    const TrainOptions& train);

struct DqnOptions {
  OffPolicyOptions off_policy{};
  double final_epsilon = 0.05;  ///< The share of random actions falls from 1 to this,
  double exploration = 0.1;     ///< over this share of the run.
  ModulePtr loss{};             ///< In place of the DqnLoss.
};

/// Double DQN (van Hasselt et al., 2016) with Huber's loss. The model's logits are the values of the actions.
std::shared_ptr<Algorithm> make_dqn(ModulePtr model, const EnvironmentFactory& make_environment,
                                    const DqnOptions& options, const TrainOptions& train);

}  // namespace tensordict::rl
