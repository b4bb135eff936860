#pragma once

// Batch norms, built in or a user's, are known by PyTorch's names for their buffers.

#include <torch/nn/module.h>

namespace tensordict::detail {

inline bool is_batch_norm(const torch::nn::Module& module) {
  return module.named_buffers(/*recurse=*/false).contains("running_mean");
}

/// The running means and variances of all the batch norms in `module`.
inline std::vector<at::Tensor> batch_statistics(const torch::nn::Module& module) {
  std::vector<at::Tensor> found;
  for (const auto& buffer : module.named_buffers()) {
    const std::string_view name = std::string_view(buffer.key()).substr(buffer.key().rfind('.') + 1);
    if (name == "running_mean" || name == "running_var") found.push_back(buffer.value());
  }
  return found;
}

}  // namespace tensordict::detail
