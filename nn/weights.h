#pragma once

#include <tensordict/nn/module.h>

namespace tensordict {

/// The parameters themselves, under the keys that `state_dict` gives them. So they require gradients and have their
/// `grad()`, and what is computed from them has a history.
TensorDict parameter_dict(const torch::nn::Module& module);

/// `module.forward(td)` with `weights` in place of the parameters and buffers of the same keys, which are nested or
/// dotted. The others are the module's own. Gradients, and what it writes to a buffer, go to the given tensors.
/// A tied weight is given once, under any of its names. No other thread may use the module meanwhile.
/// Throws KeyError for a key that is no weight's, ShapeError for another shape, and TypeError for another dtype or
/// device.
TensorDict call_with(TensorDictModule& module, const TensorDict& weights, TensorDict td);

}  // namespace tensordict
