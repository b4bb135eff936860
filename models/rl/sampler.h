#pragma once

#include <tensordict/models/modules/acting.h>
#include <tensordict/models/rl/column.h>
#include <tensordict/models/rl/environment.h>

namespace tensordict::detail {

/// `logits`, with minus infinity wherever one of the `masks` in `td` is false.
at::Tensor masked(at::Tensor logits, const TensorDict& td, const Keys& masks);

}  // namespace tensordict::detail

namespace tensordict::rl::internal {

/// Throws ConfigError unless a distribution divides its logits into choices as `leaf` does.
void check_several(const ProbabilisticOptions& distribution, const ActionLeaf& leaf);

/// Stands in for a ProbabilisticModule while it acts. Its noise is an input, so a whole policy is one plan that draws
/// nothing, and its samples follow a generator of the caller's. It also writes a continuous sample under `raw_action`.
class Sampler final : public TensorDictModule {
 public:
  struct Options {
    ActionLeaf leaf;       ///< The part of the environment's action that depends on it.
    bool samples = false;  ///< Or else it takes the mode.
    bool writes_log_prob = false;
    /// Whether its pick is that part, or becomes that through `bounds`. It then keeps to the part's `legal` among the
    /// inputs, and can `take` another action.
    bool acts = false;
    const TensorDictModule* bounds = nullptr;
  };

  Sampler(const ProbabilisticModule& module, const std::vector<Column>& inputs, const Options& options);

  /// Takes its own among the `outputs` of a call, whose shape the noise has, and adds to the `inputs` of later ones.
  void connect(std::vector<Column>& inputs, const std::vector<Column>& outputs);
  /// Adds those that `take` needs. False if it has done so before.
  bool connect_taken(std::vector<Column>& inputs);
  /// Draws the noise of the next call.
  void prepare(Random& random) const;
  /// Has the next call write this row of `actions` for instance `i`, with its `raw_action` and log-probability.
  void take(int64_t i, const Column& actions) const;
  /// Throws Error if the parameters of the last call made no distribution. Checks inside a plan would cost more.
  void check() const;
  bool pure() const override { return true; }

 private:
  void compute(TensorDict& td) override;
  void choose(TensorDict& td) const;
  at::Tensor or_taken(const TensorDict& td, const at::Tensor& pick) const;
  Key own(const char* name) const;
  std::string label() const override { return "ProbabilisticModule"; }

  ProbabilisticOptions distribution_;
  Options options_;
  detail::Acting tanh_;  // with the bounds to which it is stretched in the end
  std::optional<Column> legal_;
  std::optional<Column> noise_;
  std::optional<Column> is_taken_;
  std::optional<Column> taken_;  // a choice, or a sample before any tanh
  std::vector<Column> checked_;  // the masked logits, or the loc and the scale
};

}  // namespace tensordict::rl::internal
