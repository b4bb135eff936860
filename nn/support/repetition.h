#pragma once

#include <tensordict/nn/accelerate.h>

#include <functional>

namespace tensordict::detail {

/// Does a call of an accelerated module again, on what its inputs' tensors then hold, and into the same outputs. What
/// follows from the weights alone, such as their packing, is not done again, and nothing is checked: the caller
/// knows that no weight, buffer or mode has changed.
using Repetition = std::function<void()>;

/// Calls `module` on the Plain `td`, without grad. The result is empty unless the module is pure and one plan.
Repetition forward_to_repeat(AcceleratedModule& module, TensorDict& td);

}  // namespace tensordict::detail
