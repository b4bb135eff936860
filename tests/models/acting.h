#pragma once

#include <tensordict/core/io.h>
#include <tensordict/models/config/document.h>
#include <tensordict/models/registry.h>
#include <tensordict/models/rl.h>
#include <tensordict/nn/make_module.h>

#include "support/files.h"

namespace tensordict::testing {

inline std::shared_ptr<rl::Environment> builtin_environment(const std::string& yaml) {
  return Registry::builtin().make<rl::Environment>(detail::parse_config(yaml, "env.yaml"));
}

/// A policy that gives every instance `action`.
inline ModulePtr always(const at::Tensor& action) {
  return make_module([=](const at::Tensor& first) { return at::stack(std::vector(first.size(0), action)); },
                     {"is_init"}, {"action"});
}

/// `state`, as a checkpoint gives it back.
inline TensorDict through_file(const TensorDict& state) {
  const TempDir folder;
  save(state, folder / "state.safetensors");
  return load(folder / "state.safetensors").clone();
}

}  // namespace tensordict::testing
