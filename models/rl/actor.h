#pragma once

#include <tensordict/models/config/support/modes.h>
#include <tensordict/models/rl/collector.h>
#include <tensordict/models/rl/sampler.h>

namespace tensordict::rl::internal {

/// A policy, taken apart around its sampler, that reads columns and writes columns.
class Actor {
 public:
  /// One entry of the recurrent state, before and after a step.
  struct Carried {
    Column before;
    Column after;
  };

  /// `inputs` hold the first observations. Throws if the policy fits neither them nor `actions`.
  Actor(const ModulePtr& policy, const std::vector<Column>& inputs, ActionSpace actions,
        const CollectorOptions& options);

  /// Puts the policy in the modes in which it acts, until the result goes. Its weights must not change meanwhile.
  [[nodiscard]] detail::Modes::Held acting();
  /// With probability `epsilon`, an instance's action is replaced by a uniform one.
  void act(Random& random, double epsilon);
  /// Throws ConfigError if an output would then describe another action than the one that is taken.
  void check_can_act_at_random() const;
  std::vector<std::string> fallbacks() const;

  /// `action`, and the other outputs that were asked for, apart from the state.
  const std::vector<Column>& outputs() const { return outputs_; }
  const std::vector<Carried>& carried() const { return carried_; }

 private:
  void let_explore(const ModulePtr& policy);
  void find_outputs(const Visible& visible, const std::vector<Column>& inputs, const std::optional<Keys>& keys);
  bool acts_on_sample() const;
  void check_choice(int64_t i) const;
  void act_at_random(int64_t i, Random& random) const;

  ActionSpace actions_;
  int64_t count_;
  std::optional<Column> legal_;
  detail::Modes modes_;
  std::vector<ModulePtr> explorers_;                         // which act in training mode,
  std::vector<std::shared_ptr<torch::nn::Module>> resting_;  // but for these parts of them
  std::optional<Stage> head_;
  std::optional<Sampler> sampler_;
  std::optional<Stage> tail_;
  std::vector<Column> outputs_;  // `action` is the first
  std::vector<Carried> carried_;
};

}  // namespace tensordict::rl::internal
