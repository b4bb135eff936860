#pragma once

#include <tensordict/core/ops.h>

#include <torch/data/transforms/base.h>

#include <vector>

namespace tensordict {

/// Stacks the examples of a `Dataset<Self, TensorDict>`, so that `make_data_loader(dataset.map(Collate()), 32)`
/// yields tensordicts with a new first batch dimension.
struct Collate : torch::data::transforms::BatchTransform<std::vector<TensorDict>, TensorDict> {
  TensorDict apply_batch(std::vector<TensorDict> examples) override { return stack(examples); }
};

}  // namespace tensordict
