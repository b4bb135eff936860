#pragma once

#include <tensordict/nn/module.h>

#include <string>
#include <vector>

namespace tensordict {

/// Runs each of its members on the same entries, and stacks what they write just after the batch dimensions: a
/// `value` of shape [batch, 1] becomes [batch, members, 1]. The members may be unlike. Each keeps its own weights,
/// under its position, and its mode.
///
/// On the CPU all their products and gradients run as one plan, as under `accelerate`, so no weight is stacked.
class Ensemble final : public TensorDictModule {
 public:
  /// Writes the `out_keys`, by default those that all members write. Throws KeyError if there is none or a member
  /// lacks one, and TypeError if there is no member or one is null.
  explicit Ensemble(std::vector<ModulePtr> members, const Keys& out_keys = {});

  const std::vector<ModulePtr>& members() const { return members_; }
  /// Turned off, the members run eagerly, unless the ensemble is part of something accelerated.
  void set_accelerated(bool on) { is_accelerated_ = on; }
  /// Whether all of the members are.
  bool pure() const override { return in_turn_->pure(); }

 private:
  Ensemble(ModulePtr in_turn, std::vector<ModulePtr>&& members);
  void compute(TensorDict& td) override;
  ModulePtr rebuild(Cloner& cloner) const override;

  std::vector<ModulePtr> members_;
  ModulePtr in_turn_;
  ModulePtr planned_;
  bool is_accelerated_ = true;
};

}  // namespace tensordict
