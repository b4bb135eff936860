#pragma once

#include <tensordict/core/tensordict.h>

#include <torch/nn/module.h>

namespace tensordict {

/// The parameters and buffers, detached and sharing their memory, nested by name: `{"head", "weight"}`.
/// A shared weight appears once, under its first name. The batch size is empty.
TensorDict state_dict(const torch::nn::Module& module);

/// Copies `state`, whose keys are nested or dotted, into the module, converting between floating-point dtypes.
/// Changes nothing unless all fits: one KeyError lists every missing, unexpected and misshapen entry (a ShapeError
/// if the names are right). A shared weight's other names may be present, with equal values.
void load_state_dict(torch::nn::Module& module, const TensorDict& state);

}  // namespace tensordict
