#pragma once

#include <tensordict/models/rl/collector.h>
#include <tensordict/models/rl/leaf_rules.h>
#include <tensordict/models/rl/modes.h>
#include <tensordict/models/rl/sampler.h>
#include <tensordict/nn/sequential.h>
#include <tensordict/nn/support/repetition.h>

namespace tensordict::rl::internal {

/// A policy that reads columns and writes columns.
class Actor {
 public:
  /// One entry of the recurrent state, before and after a step.
  struct Carried {
    Column before;
    Column after;
  };

  /// `shown` hold the first observations. Throws if the policy fits neither them nor `actions`.
  Actor(const ModulePtr& policy, const std::vector<Column>& shown, const ActionSpace& actions,
        const CollectorOptions& options);

  /// Puts the policy in the modes in which it acts, until the result goes. Its weights must not change meanwhile.
  [[nodiscard]] detail::Modes::Held acting();
  /// With probability `epsilon`, an instance's action is replaced by a uniform one. Above 0, it needs `expect_random`.
  void act(Random& random, double epsilon);
  /// Throws ConfigError if an output would then describe another action than the one that is taken.
  void expect_random();
  std::vector<std::string> fallbacks() const;

  /// The leaves of `action`, and then the other outputs that were asked for, apart from the state.
  const std::vector<Column>& outputs() const { return outputs_; }
  const std::vector<Carried>& carried() const { return carried_; }

 private:
  /// One leaf of the action.
  struct Part {
    LeafRules rules;
    Column at_random;
    std::shared_ptr<Sampler> sampler{};  // All parts have one, or none does.
    bool acts_on_sample = false;
  };

  ModulePtr with_samplers(const SequentialTensorDict& whole, const CollectorOptions& options,
                          const std::optional<Keys>& wanted);
  void make_sampler(Part& part, std::span<const SequentialTensorDict::Step> onward, const CollectorOptions& options,
                    const std::optional<Keys>& wanted);
  void let_explore(const ModulePtr& policy);
  void try_out();
  void find_outputs(const std::vector<Column>& shown, const std::map<Key, Key>& state, const std::optional<Keys>& keys);
  TensorDict copies_of_inputs() const;
  void run(std::uint64_t seed);

  std::vector<Part> parts_;
  int64_t count_;
  detail::Modes modes_;
  std::vector<ModulePtr> explorers_;                         // which act in training mode,
  std::vector<std::shared_ptr<torch::nn::Module>> resting_;  // but for these parts of them
  ModulePtr module_;                                         // the policy's steps, with the samplers
  std::shared_ptr<AcceleratedModule> accelerated_;
  at::Device device_;
  bool draws_ = false;         // from LibTorch's generators
  bool needs_copies_ = false;  // of its inputs, which it may keep or change

  std::vector<Column> inputs_;
  TensorDict shared_inputs_{{}, {}};
  std::vector<Column> written_;  // all leaves that it writes
  std::vector<Column> outputs_;
  std::vector<Carried> carried_;
  std::vector<int64_t> acting_at_random_;

  detail::Repetition repetition_;
  bool is_current_ = false;          // whether that has run since `acting`
  std::vector<at::Tensor> results_;  // for each of `written_`
};

}  // namespace tensordict::rl::internal
