#pragma once

#include <tensordict/nn/module.h>

namespace tensordict::detail {

/// Whether what `model`, in its present mode, gives for one of `rows` depends on the others, as with a batch norm.
/// It takes two rows or more, on any device, and leaves the buffers and the random state as they were.
bool mixes_rows(TensorDictModule& model, const TensorDict& rows, at::Device device);

}  // namespace tensordict::detail
