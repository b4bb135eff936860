#pragma once

#include <tensordict/core/tensordict.h>

namespace tensordict::rl {

struct GaeOptions {
  double gamma = 0.99;
  double lambda = 0.95;
};

/// Generalised advantage estimation (Schulman et al., 2016) along the last batch dimension, which is time.
/// Reads `value` and, under `next`, `value`, `reward`, `terminated` and `done`; each may end in a dimension of 1.
/// Sets `advantage` and `return` (their sum with `value`) as float32 of the batch's shape, without gradient.
/// `next.value` counts at a truncation and at the last step, and never at a termination.
/// No sum goes on from one `collector.instance` to another.
void gae(TensorDict steps, const GaeOptions& options = {});

}  // namespace tensordict::rl
