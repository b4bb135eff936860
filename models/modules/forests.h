#pragma once

#include <tensordict/nn/module.h>

namespace tensordict::detail {

/// Whether the module hands the `parent` that it is given to a fold, or to attention over ancestors.
bool reads_forests(const TensorDictModule& module);

}  // namespace tensordict::detail
