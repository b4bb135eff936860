#pragma once

#include <tensordict/core/support/message.h>
#include <tensordict/core/tensordict.h>

#include <ATen/core/grad_mode.h>

namespace tensordict::detail {

/// Copies `given` into the tensors of an optimizer's `own` state, or throws and changes nothing.
inline void load_optimizer_state(std::string_view optimizer, const TensorDict& own, const TensorDict& given) {
  const std::vector<Item> targets = own.items(Scope::Leaves);
  if (const std::size_t count = given.keys(Scope::Leaves).size(); count != targets.size()) {
    fail<KeyError>(optimizer, ": the state has ", count, " tensors, but these parameters need ", targets.size());
  }
  for (const auto& [key, target] : targets) {
    if (const at::Tensor source = given.get(key); source.sizes() != target.tensor().sizes()) {
      fail<ShapeError>(optimizer, ": ", quote_key(key), " has shape ", source.sizes(), ", not ",
                       target.tensor().sizes());
    }
  }
  const at::NoGradGuard no_grad;
  for (const auto& [key, target] : targets) target.tensor().copy_(given.get(key));
}

}  // namespace tensordict::detail
