#include <tensordict/core/support/memory.h>
#include <tensordict/models/config/support/memory_guard.h>

#include <c10/core/CPUAllocator.h>

#include <atomic>
#include <mutex>

namespace tensordict::detail {
namespace {

std::atomic<bool> guards_allowed = false;
thread_local const std::string* guarded = nullptr;  // the subject of the innermost guard
thread_local std::size_t unchecked_bytes = 0;

/// Stands before LibTorch's allocator while any thread has a guard. Tensors point to it, so it is never destroyed.
struct CheckingAllocator final : c10::Allocator {
  static CheckingAllocator& instance() {
    static auto* const allocator = new CheckingAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    if (guarded != nullptr) unchecked_bytes += bytes;
    if (unchecked_bytes >= kBytesWorthChecking) {
      unchecked_bytes = 0;
      check_memory(static_cast<double>(bytes), *guarded);
    }
    return inner.load()->allocate(bytes);
  }
  c10::DeleterFnPtr raw_deleter() const override { return inner.load()->raw_deleter(); }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    inner.load()->copy_data(to, from, bytes);
  }

  std::atomic<c10::Allocator*> inner = nullptr;
  std::mutex mutex;
  int guards = 0;
};

}  // namespace

void allow_memory_guards(bool allowed) { guards_allowed = allowed; }

MemoryGuard::MemoryGuard(std::string subject) : active_(guards_allowed), subject_(std::move(subject)) {
  if (!active_) return;
  CheckingAllocator& allocator = CheckingAllocator::instance();
  const std::scoped_lock lock(allocator.mutex);
  outer_ = std::exchange(guarded, &subject_);
  if (allocator.guards++ > 0) return;
  allocator.inner = c10::GetCPUAllocator();
  c10::SetCPUAllocator(&allocator);
}

MemoryGuard::~MemoryGuard() {
  if (!active_) return;
  CheckingAllocator& allocator = CheckingAllocator::instance();
  const std::scoped_lock lock(allocator.mutex);
  guarded = outer_;
  if (--allocator.guards == 0) c10::SetCPUAllocator(allocator.inner);
}

}  // namespace tensordict::detail
