#pragma once

// Taking a pipeline apart.

#include <tensordict/nn/module.h>

namespace tensordict::detail {

/// What `module` runs, in order, with every sequence taken apart.
std::vector<ModulePtr> flat_steps(const ModulePtr& module);

/// `select_subsequence` for any module. Throws KeyError if it does not write one of the `keys`.
ModulePtr part_that_writes(const ModulePtr& module, const Keys& keys);

/// Its in keys, and then its optional ones.
Keys keys_read_by(const TensorDictModule& module);

}  // namespace tensordict::detail
