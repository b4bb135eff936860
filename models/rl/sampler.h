#pragma once

#include <tensordict/models/rl/stage.h>
#include <tensordict/nn/probabilistic.h>

namespace tensordict::rl::internal {

/// Does a ProbabilisticModule's work over columns, with a generator of the caller's.
class Sampler {
 public:
  /// Adds the module's outputs to `visible`, and `raw_action` for a continuous family.
  Sampler(const ProbabilisticModule& module, bool explore, int64_t count, Visible& visible);

  /// For the sampler of an environment's choice: it keeps to `legal` too. Throws unless there are so many logits.
  void choose_among(int64_t choices, const std::optional<Column>& legal);
  /// Does the work of the step after the module too, if that only bounds its action. Returns whether it does.
  bool take_over(const TensorDictModule& step);
  /// Throws Error for parameters that make no distribution.
  void run(Random& random) const;
  /// Has the other outputs of an instance describe the action that has been put in place of the sample.
  void describe(int64_t i) const { pick(i, nullptr); }
  const Column& action() const { return action_; }

 private:
  // Without `random`, these take the action as it is. Two return its log-probability.
  void pick(int64_t i, Random* random) const;
  double pick_choice(int64_t i, Random* random) const;
  double pick_vector(int64_t i, Random* random) const;
  /// The sample that gives this value of element `k`.
  float raw_behind(float action, std::size_t k) const;

  ProbabilisticOptions options_;
  bool samples_;
  int64_t count_;
  Column first_;                  // the logits or the loc
  std::optional<Column> second_;  // the mask or the scale
  std::optional<Column> legal_;
  Column action_;
  Column raw_;
  std::optional<Column> log_prob_;
  std::vector<float> low_;  // of that step, for each element
  std::vector<float> high_;
  bool stretches_ = false;
};

}  // namespace tensordict::rl::internal
