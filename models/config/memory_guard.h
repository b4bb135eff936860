#pragma once

#include <cstddef>

namespace tensordict::detail {

/// Throws ConfigError if `bytes` more would not fit in this machine's memory.
void check_memory(double bytes);

/// Guards do nothing until this allows them: they stand in for the process's CPU allocator, which only a program may
/// change.
void allow_memory_guards(bool allowed);

/// While one lives, this thread's CPU tensors go through `check_memory`. The system grants more than it has, so a
/// slip such as three extra zeros in a width would otherwise get the process killed without a word.
class MemoryGuard {
 public:
  MemoryGuard();
  MemoryGuard(const MemoryGuard&) = delete;
  MemoryGuard& operator=(const MemoryGuard&) = delete;
  ~MemoryGuard();

 private:
  bool active_;
};

}  // namespace tensordict::detail
