#pragma once

#include <tensordict/nn/module.h>

namespace tensordict::detail {

/// Runs each of SAC's critics on the same entries, and writes their values side by side as `q_values`, and the least of
/// them as `q_value`.
class Critics final : public TensorDictModule {
 public:
  /// With `judges`, gradients go back through `action` alone, and to nothing else that a critic reads.
  Critics(const std::vector<ModulePtr>& critics, bool judges);
  bool pure() const override;

 private:
  void compute(TensorDict& td) override;
  at::Tensor judge(const ModulePtr& critic, const TensorDict& td) const;

  std::vector<ModulePtr> critics_;
  bool judges_;
};

}  // namespace tensordict::detail
