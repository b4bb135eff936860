#pragma once

// Muon (Jordan et al., 2024), as torch.optim.Muon defines it.

#include <ATen/core/Tensor.h>

namespace tensordict::detail {

struct MuonOptions {
  double lr = 1e-3;
  double weight_decay = 0.1;
  double momentum = 0.95;
  bool nesterov = true;
};

/// One step for weights of two or more dimensions, each read as the matrix [size(0), the rest], with the gradients
/// divided by `divisor` if that is above 1. Those without a gradient are passed over. Never waits for an accelerator.
/// Updates are made orthogonal in bfloat16, but in float32 on a CPU without it, and in float64 for such weights.
void muon_update(at::TensorList weights, at::TensorList momenta, const MuonOptions& options, double divisor);

}  // namespace tensordict::detail
