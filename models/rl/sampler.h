#pragma once

#include <tensordict/models/modules/acting.h>
#include <tensordict/models/rl/column.h>
#include <tensordict/models/rl/environment.h>

namespace tensordict::detail {

/// `logits`, with minus infinity wherever one of the `masks` in `td` is false.
at::Tensor masked(at::Tensor logits, const TensorDict& td, const Keys& masks);

}  // namespace tensordict::detail

namespace tensordict::rl::internal {

/// Stands in for a ProbabilisticModule while it acts. Its noise is an input, so a whole policy is one plan that draws
/// nothing, and its samples follow a generator of the caller's. It also writes a continuous sample as `raw_action`.
class Sampler final : public TensorDictModule {
 public:
  struct Options {
    bool samples = false;  ///< Or else it takes the mode.
    bool writes_log_prob = false;
    /// If its pick is the environment's action, or becomes that through `bounds`. It then keeps to the `legal` among
    /// the inputs, and can `take` another action.
    const ActionSpace* actions = nullptr;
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
