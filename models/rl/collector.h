#pragma once

#include <tensordict/models/rl/environment.h>
#include <tensordict/nn/module.h>

#include <memory>
#include <optional>

namespace tensordict::rl {

struct CollectorOptions {
  /// Decides every episode and every random action.
  std::uint64_t seed = 0;
  /// Whether actions are sampled. Otherwise they are what the policy writes in evaluation mode.
  bool explore = true;
  /// What steps hold of the policy's outputs besides `action` and its recurrent state; by default, all of them.
  /// Parts of a sequence that none of these needs, such as a critic, are not run.
  std::optional<Keys> keys{};
  /// Whether the policy runs through `tensordict::accelerate`.
  bool accelerate = true;
};

/// With several agents, the reward is the mean over those that took part, and the length is until the last has left.
struct Episode {
  double total_reward = 0;
  int64_t length = 0;
};

/// Lets a policy act in an environment with its present weights, and begins a new episode wherever one ends.
///
/// A step holds the observations as the environment gave them, what the policy wrote, `is_init`, and under `next` the
/// observations that followed, `reward`, `terminated`, `truncated` and `done`. At the end of an episode, `next` has its
/// true last observation. `collector.instance` (int32) keeps the instances apart when steps are flattened.
///
/// The policy reads observations and perhaps `is_init`, and writes `action`. If that comes from a ProbabilisticModule
/// among the steps of a sequence, the other steps run in evaluation mode and the collector draws the sample itself. A
/// continuous sample, before any tanh or clipping, is then kept as `raw_action`. Any other policy explores by its own
/// `forward` in training mode. A vector `action` is clipped to the environment's bounds. A choice that `legal` forbids
/// is never sent: the collector does not draw it, and throws if the policy picks it itself.
///
/// An optional key K that the policy also writes, as `next.K` or K, is recurrent state: zero where `is_init` is true,
/// and otherwise what the last step wrote. A step holds the state before it as K, and after it as `next.K`.
///
/// Several agents share the policy, and each counts as an instance. Steps then also hold `active`, and what else the
/// policy reads of `offered_specs`. A step that is not `active` is to be ignored; it is `terminated`, without reward.
class Collector {
 public:
  /// Begins the first episodes. Throws if the policy does not fit the environment's observations or actions.
  Collector(std::shared_ptr<Environment> environment, const ModulePtr& policy, const CollectorOptions& options = {});
  Collector(Collector&&) noexcept;
  Collector& operator=(Collector&&) noexcept;
  ~Collector();

  /// The next `steps` steps of every instance: batch size [count, steps] or [count, agents, steps], on the CPU. If the
  /// environment throws, or gives a number that is not finite, the Error names the frame and the instance.
  TensorDict collect(int64_t steps);
  /// As `collect`, into what an earlier `collect` returned.
  void collect_out(const TensorDict& out);

  /// From now on, this share of the actions is uniformly random among those allowed: 1 for a warm-up. `log_prob`
  /// and `raw_action` are the policy's for the action that is taken; throws ConfigError if they cannot be.
  void set_epsilon(double epsilon);

  /// The episodes that ended during the last `collect`.
  const std::vector<Episode>& episodes() const;
  /// The steps so far, summed over the instances and over all of their agents, active or not.
  int64_t frames() const;
  /// As `AcceleratedModule`'s, for the policy.
  std::vector<std::string> fallbacks() const;

  /// All that an equal collector needs to go on exactly as this one does, the environment's state included.
  TensorDict state() const;
  void load_state(const TensorDict& state);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// The observations that a policy may read: the environment's. With several agents, there are also `active`, the
/// agent's index `agent`, and under `team` the observations and `active` of all, [agents, ...], zero for the absent.
Specs offered_specs(const Environment& environment);

/// For each key of the policy's recurrent state, the key under which it writes the next one. `observations` are the
/// environment's.
std::map<Key, Key> recurrent_state(const TensorDictModule& policy, const Specs& observations);

}  // namespace tensordict::rl
