#pragma once

#include <tensordict/nn/accelerate/rehearsal.h>
#include <tensordict/nn/plan/plan.h>
#include <tensordict/nn/support/repetition.h>

#include <deque>
#include <mutex>

namespace tensordict::detail {

/// A script, planned for some of its results. Those that need gradients hang on one autograd node; or, with a loss,
/// the gradients of that are added to the externals' in the same plan, and the results have no history.
class Program : public std::enable_shared_from_this<Program> {
 public:
  /// Finishes `rehearsal`, which has played all of the script and kept the `outputs`.
  Program(Script script, std::vector<Ref> outputs, Ref loss, Rehearsal& rehearsal);

  const std::vector<Ref>& outputs() const { return outputs_; }
  Ref loss() const { return loss_; }
  /// Empty if it has a plan. Otherwise the script is to be played.
  const std::string& refusal() const { return refusal_; }
  const std::vector<std::string>& fallbacks() const { return fallbacks_; }

  /// Whether no external that it writes shares memory with another.
  bool can_take(const std::vector<at::Tensor>& externals) const;
  /// Whether the gradients of these can be added to without autograd.
  static bool can_add_to_grads(const std::vector<at::Tensor>& externals);

  /// Sets one tensor for each output. `scale` multiplies the mean of the loss.
  void run(const std::vector<at::Tensor>& externals, const Stretch& stretch, double scale,
           std::vector<at::Tensor>& results);

  /// Of the run that gave `results`, in which the `inputs` change. Empty if that had a loss, a history or other
  /// effects.
  Rerun repetition(const std::vector<at::Tensor>& externals, const std::vector<at::Tensor>& results,
                   const std::vector<Value>& inputs);

 private:
  class Node;
  struct Output {
    Operand operand;
    int viewed;  ///< The external that it is a view of, or -1.
    int twin;    ///< The first output that has the same memory, which may be itself.
    int64_t bytes;
    bool has_history;
    int base = -1;  ///< The output that it is a view of, with its history.

    bool hangs() const { return has_history && viewed < 0 && base < 0; }
  };
  /// The way back for some of the outputs and externals.
  struct Backward {
    std::vector<bool> wanted;  ///< For each output with history, and then for each external that needs a gradient.
    std::optional<Plan> plan{};
    std::size_t buffers = 0;
    std::vector<BufferId> given{};
    std::vector<Operand> found{};
  };

  void plan(Rehearsal& rehearsal);
  void describe_outputs(Rehearsal& rehearsal, std::vector<bool>& is_bound);
  void add_gradients(Rehearsal& rehearsal, std::vector<bool>& is_bound);
  void find_kin(Rehearsal& rehearsal);
  void keep_for_backward(Rehearsal& rehearsal, std::vector<bool>& is_bound);
  Backward plan_backward(Rehearsal& rehearsal, std::vector<bool> wanted) const;
  const Backward& backward_for(const std::vector<bool>& wanted,
                               const std::function<std::vector<at::Tensor>()>& externals);

  Script script_;
  std::vector<Ref> outputs_;
  Ref loss_;
  int64_t recorded_rows_;
  std::string refusal_;
  std::vector<std::string> fallbacks_;

  std::optional<Plan> plan_;
  std::size_t buffers_ = 0;
  std::vector<std::pair<int, BufferId>> inputs_;  // by the externals' places
  std::vector<int> written_;
  std::vector<int> versioned_;  // those of them whose writes ATen counts
  std::vector<int> trained_;    // the places of the externals that need gradients
  std::vector<Output> made_;
  std::vector<bool> changes_;  // and how the plan splits for them
  std::shared_ptr<const Plan::Split> split_;
  // With a loss.
  std::vector<std::pair<int, BufferId>> grads_;
  BufferId seed_ = kNoBuffer;
  int64_t loss_count_ = 1;
  // With a node.
  std::vector<std::pair<BufferId, int64_t>> saved_;  // with their bytes, in one block
  std::vector<bool> is_read_backward_;
  std::vector<TensorLayout> layouts_;  // of the externals
  std::vector<bool> is_number_;
  /// For each output that hangs on the node: the first that shares some of its history, and whether another follows
  /// from it.
  std::vector<std::pair<std::size_t, bool>> kin_;
  std::vector<at::Generator> generators_;
  std::mutex backwards_mutex_;
  std::deque<Backward> backwards_;
};

}  // namespace tensordict::detail
