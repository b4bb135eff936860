#pragma once

#include <tensordict/models/agents.h>
#include <tensordict/models/config/fields.h>
#include <tensordict/models/rl/agents/pass.h>
#include <tensordict/models/rl/agents/policy.h>
#include <tensordict/models/rl/collector.h>
#include <tensordict/models/rl/evaluate.h>
#include <tensordict/models/rl/replay_buffer.h>
#include <tensordict/models/standardize.h>
#include <tensordict/models/train/copies.h>
#include <tensordict/models/train/fallback_news.h>

namespace tensordict::detail {

/// Where a config has an algorithm's options, as an OptionError names it.
constexpr const char* kAlgorithmSection = "train.algorithm";

Fields ppo_loss_fields(rl::PpoLossOptions& o);
Fields ppo_fields(rl::PpoOptions& o);
Fields sac_fields(rl::SacOptions& o);
Fields dqn_fields(rl::DqnOptions& o);

/// Throws OptionError at that field unless there is memory for `frames` collected steps of `environment`, or for as
/// many rows of a replay buffer.
void check_frames_fit(const char* section, const char* field, const rl::Environment& environment, double frames,
                      const std::string& subject, bool in_replay = false);

/// Scales rewards by the spread of the discounted sums of those so far, as Gymnasium's NormalizeReward does, and keeps
/// them within 10 of zero.
class RewardScale {
 public:
  RewardScale(int64_t instances, double gamma);

  /// Takes in every rank's collected steps; of several agents, only those that are `active`.
  void observe(const TensorDict& steps, const Ranks& ranks);
  /// In place, on contiguous float32.
  void apply(const at::Tensor& rewards) const;

  TensorDict state() const;
  void load_state(const TensorDict& state);

 private:
  void refresh();

  double gamma_;
  at::Tensor sums_;  // of each instance's episode
  Standardize moments_{"sum", "sum"};
  float factor_ = 1;
};

struct AgentSetup {
  int64_t rollout;
  int64_t rollouts_per_step = 1;
  double gamma;
  bool normalize_reward;
  int64_t eval_episodes;
  bool samples;            // or else takes the mode, but for `Collector::set_epsilon`
  bool on_policy = false;  // It learns in evaluation mode, from samples as they were drawn.
};

/// What the algorithms share: acting, the statistics of what is seen, the optimizer, evaluating, and resuming all of
/// that. A step that throws is undone.
class Agent : public Algorithm {
 public:
  Metrics step(TrainStep& step) final;
  Metrics evaluate() final;
  TensorDict state() const final;
  void load_state(const TensorDict& state) final;
  AlgorithmTraits traits() const override;

  /// Where and how `evaluate` plays.
  const std::shared_ptr<rl::Environment>& evaluation_environment() const { return evaluation_; }
  rl::EvaluationOptions evaluation_options() const {
    return {.episodes = setup_.eval_episodes, .accelerate = accelerated_};
  }

 protected:
  /// The two environments, which a subclass may want to look at first.
  struct Environments {
    explicit Environments(const rl::EnvironmentFactory& make);

    std::shared_ptr<rl::Environment> training;
    std::shared_ptr<rl::Environment> evaluation;
  };

  Agent(ModulePtr model, const Environments& environments, const AgentSetup& setup, const TrainOptions& train);

  /// One step, with `rollouts_per_step` calls of `collect`. An `observe` follows it.
  virtual Metrics learn(TrainStep& step) = 0;
  /// Those of each accelerated module of the updates.
  virtual std::vector<std::vector<std::string>> fallbacks() const = 0;
  /// What it has learnt besides the model and the optimizer's state: the same on every rank, and shared, not copied.
  virtual TensorDict learnt() const { return TensorDict({}, {}); }
  virtual void load_learnt(const TensorDict& /*state*/) {}

  /// `given`, or else `fallback`, on the device. Its weights are trained and saved under `name`. Call it before
  /// `optimize`.
  ModulePtr adopt_loss(const std::string& name, const ModulePtr& given, ModulePtr fallback);
  /// Makes the optimizer, for these weights and those of the losses. A subclass's constructor calls it.
  void optimize(const Optimizer::Weights& weights);
  /// After that: has a new run refused if the outputs of `module` for `example` depend on any other weight.
  void examine(TensorDictModule& module, const TensorDict& example);
  Optimizer& optimizer() const { return *optimizer_; }
  /// Whether the state that was loaded is of the first format. Such a run goes on as it began: with the weight decay
  /// of supervised training, and with critics that read actions in the environment's units.
  bool has_first_format() const { return has_first_format_; }

  /// A rollout with the present weights, as the Collector gives it, in the same tensors each time.
  const TensorDict& collect();
  /// Whether the modules that keep statistics have any.
  bool is_fitted() const;
  /// Adds to those statistics what every rank has collected since the last call.
  void observe();
  /// How many frames that would be, on this rank.
  int64_t unobserved_frames() const { return std::ssize(unobserved_) * instances_ * setup_.rollout; }
  /// Scales contiguous `rewards` in place, if they are to be normalised.
  void normalize(const at::Tensor& rewards) const;

  PolicyLayout policy_;
  rl::Collector collector_;
  std::optional<rl::ReplayBuffer> buffer_;  // of a subclass that keeps its steps
  int64_t updates_ = 0;
  at::Device device_;
  bool accelerated_;
  bool is_team_;         // Then only the steps that are `active` count.
  std::string refusal_;  // as in AlgorithmTraits

 private:
  void make_optimizer();
  /// All that is the same on every rank and changes in place, but for the model.
  TensorDict shared_state() const;
  Metrics take_step(TrainStep& step);
  void track_batch_statistics(const TensorDict& rows);
  TensorDict memory() const { return buffer_ ? buffer_->state() : TensorDict({}, {}); }
  /// This rank's, without its `memory`.
  TensorDict acting_state() const;
  /// Every rank's, given the `acting_state`.
  TensorDict experience(TensorDict own) const;
  void take_up_experience();
  void log_episodes(Metrics& metrics);

  std::shared_ptr<rl::Environment> evaluation_;
  AgentSetup setup_;
  int64_t instances_;  // times their agents
  Ranks ranks_;
  std::map<std::string, ModulePtr> losses_;
  std::vector<std::shared_ptr<FittedModule>> fitted_;
  std::vector<std::shared_ptr<torch::nn::Module>> batch_norms_;  // if the updates do not run them in training mode
  Optimizer::Weights weights_;
  OptimizerOptions optimizer_options_;
  std::unique_ptr<Optimizer> optimizer_;
  bool has_first_format_ = false;
  TensorCopies before_step_;
  Warn warn_;
  FallbackNews news_;
  std::optional<RewardScale> reward_scale_;
  std::optional<TensorDict> steps_;
  std::vector<TensorDict> unobserved_;
  std::vector<rl::Episode> episodes_;  // of this step
  TensorDict others_{{}, {}};          // the experience of the other ranks, since only the leader saves
  // Experience that was loaded waits for a step, as an evaluation needs none and may use other environments.
  std::optional<TensorDict> waiting_;
};

}  // namespace tensordict::detail
