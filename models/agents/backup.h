#pragma once

#include <tensordict/core/tensordict.h>

namespace tensordict::detail {

/// The earlier values of tensors that change in place. Its memory is reused from one `take` to the next.
class Backup {
 public:
  void take(const TensorDict& state);
  /// Copies back into the tensors that `take` was last given.
  void put_back() const;

 private:
  std::vector<Value> originals_;
  std::vector<at::Tensor> copies_;
};

}  // namespace tensordict::detail
