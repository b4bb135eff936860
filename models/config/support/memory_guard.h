#pragma once

#include <string>

namespace tensordict::detail {

/// Guards do nothing until this allows them: they stand in for the process's CPU allocator, which only a program may
/// change.
void allow_memory_guards(bool allowed);

/// While one lives, this thread's CPU tensors go through `check_memory`.
class MemoryGuard {
 public:
  /// `subject` is what the error says needs the memory.
  explicit MemoryGuard(std::string subject = "it");
  MemoryGuard(const MemoryGuard&) = delete;
  MemoryGuard& operator=(const MemoryGuard&) = delete;
  ~MemoryGuard();

 private:
  bool active_;
  std::string subject_;
  const std::string* outer_ = nullptr;
};

}  // namespace tensordict::detail
