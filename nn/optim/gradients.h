#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace tensordict::detail {

/// Keeps the memory of small gradients from one step to the next, while a weight that a step does not reach still
/// counts as having none.
class KeptGradients {
 public:
  /// Fills each gradient with zeros; or drops it, if the weights are many or anything else may be looking at it.
  void clear(at::TensorList weights);
  /// Drops those that nothing has written since `clear`, which was given the same weights.
  void drop_unwritten(at::TensorList weights);

 private:
  struct Cleared {
    const void* gradient = nullptr;
    int64_t version = 0;
  };
  std::vector<Cleared> cleared_;
};

}  // namespace tensordict::detail
