#pragma once

// Mistakes in how data, model and loss are joined, with which a run would learn something else than was meant.

#include <tensordict/models/train/optimizer.h>

namespace tensordict::detail {

/// Throws ConfigError if a module reads a key that neither the data nor an earlier one gives.
void check_wiring(const TensorDictModule& model, const TensorDictModule& loss, const std::vector<ModulePtr>& metrics,
                  const Specs& data);

/// Gives each NllLoss that has no bounds of its own those of its actor. Then says what is wrong, if the model replaces
/// a target, overwrites a result that the loss needs, or acts by another distribution than the loss has; or nothing.
std::string join_loss(const ModulePtr& model, const ModulePtr& loss, const std::vector<ModulePtr>& metrics,
                      const Specs& data);

/// The tensors that get a gradient from a result, and are no `weights`.
class StrayWeights {
 public:
  StrayWeights(const at::Tensor& result, const Optimizer::Weights& weights);
  /// What is wrong if one is still there. Call it once the result has gone, and with it all temporary tensors.
  std::string fault() const;

 private:
  std::vector<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> found_;
};

/// That fault of any output of `module` for `example`, in evaluation mode and without moving the random state.
std::string find_stray_weight(TensorDictModule& module, const TensorDict& example, const Optimizer::Weights& weights);

}  // namespace tensordict::detail
