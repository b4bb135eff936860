#pragma once

#include <tensordict/models/train/optimizer.h>

namespace tensordict::detail {

/// A weight that requires a gradient, and the place of its group; past the last group if it fits none.
struct GroupedWeight {
  at::Tensor weight;
  std::size_t group;
  bool is_outer = false;  ///< Whether a name of it is that of a Transformer's table or head.
};

/// Each weight once, in order. Throws OptionError for a group that gets none.
std::vector<GroupedWeight> assign_groups(const Optimizer::Weights& weights, const std::vector<ParameterGroup>& groups);

/// The model's weights under all of their names, and then the loss's under "loss.".
Optimizer::Weights weights_of(const torch::nn::Module& model, const torch::nn::Module* loss);

}  // namespace tensordict::detail
