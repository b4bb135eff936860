#pragma once

#include <functional>

namespace tensordict::detail {

/// Calls `work` with the name of each instruction set that this build has and this processor runs. Meanwhile the whole
/// process gets that set's kernels, so this is for tests and benchmarks. Without Highway there is none.
void for_each_simd_target(const std::function<void(const char* name)>& work);

}  // namespace tensordict::detail
