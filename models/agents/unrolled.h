#pragma once

#include <tensordict/nn/module.h>

#include <map>

namespace tensordict::detail {

/// Runs a recurrent policy, which takes one step, along a batch of [sequences, time], and writes its `outputs`.
/// The state, with keys as in PolicyLayout, is read at the first step only, and zeroed where `is_init` is true.
ModulePtr make_unrolled(const ModulePtr& policy, const Keys& outputs, const std::map<Key, Key>& state);

}  // namespace tensordict::detail
