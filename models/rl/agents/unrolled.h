#pragma once

#include <tensordict/nn/module.h>

#include <map>

namespace tensordict::detail {

/// Runs a recurrent `policy`, which takes one step, along sequences of that `length`, and writes its `outputs`. A batch
/// holds the first step of every sequence, then the second of each, and so on. The state, with keys as in PolicyLayout,
/// is read at the first step only, and zeroed where `is_init` is true.
ModulePtr make_unrolled(const ModulePtr& policy, const Keys& outputs, const std::map<Key, Key>& state, int64_t length);

}  // namespace tensordict::detail
