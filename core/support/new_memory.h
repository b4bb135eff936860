#pragma once

#include <c10/core/Storage.h>

namespace tensordict::detail {

/// Uninitialised memory for a CPU tensor, aligned as LibTorch's own is. That comes from `posix_memalign`, which passes
/// by malloc's caches, and in glibc before 2.38 cannot reuse a freed block of the same size: a loop that keeps anything
/// small then grows by its largest temporary at each turn.
c10::Storage new_memory(std::size_t bytes);

}  // namespace tensordict::detail
