#pragma once

#include <tensordict/nn/module.h>

namespace tensordict::detail {

/// `module` under other keys, which stand for its own in order; the out key "_" discards. With its own keys, itself.
ModulePtr with_keys(const ModulePtr& module, const Keys& in_keys, const Keys& out_keys);

}  // namespace tensordict::detail
