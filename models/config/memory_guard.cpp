#include <tensordict/core/support/message.h>
#include <tensordict/models/config/memory_guard.h>

#include <c10/core/CPUAllocator.h>

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <fstream>
#include <mutex>

namespace tensordict::detail {
namespace {

std::atomic<bool> guards_allowed = false;
thread_local int guards_here = 0;
thread_local std::size_t unchecked_bytes = 0;

double page_size() { return static_cast<double>(sysconf(_SC_PAGESIZE)); }

double machine_memory() {
  const double physical = static_cast<double>(sysconf(_SC_PHYS_PAGES)) * page_size();
  double container = 0;
  return std::ifstream("/sys/fs/cgroup/memory.max") >> container ? std::min(physical, container) : physical;
}

/// Without mapped files, which the system can drop. Zero where there is no /proc.
double memory_in_use() {
  double size = 0;
  double resident = 0;
  double files = 0;
  std::ifstream("/proc/self/statm") >> size >> resident >> files;
  return (resident - files) * page_size();
}

std::string gigabytes(double bytes) {
  const auto tenths = std::llround(std::min(bytes / 1e8, 1e18));
  return std::to_string(tenths / 10) + "." + std::to_string(tenths % 10) + " GB";
}

/// Stands before LibTorch's allocator while any thread has a guard. Tensors point to it, so it is never destroyed.
struct CheckingAllocator final : c10::Allocator {
  static CheckingAllocator& instance() {
    static auto* const allocator = new CheckingAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    constexpr std::size_t kCheckEvery = 32U << 20U;
    if (guards_here > 0) unchecked_bytes += bytes;
    if (unchecked_bytes >= kCheckEvery) {
      unchecked_bytes = 0;
      check_memory(static_cast<double>(bytes));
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

void check_memory(double bytes) {
  constexpr double kUsable = 0.9;
  const double needed = memory_in_use() + bytes;
  const double there = machine_memory();
  if (needed > kUsable * there) {
    fail<ConfigError>("needs at least ", gigabytes(needed), " of memory, and this machine has ", gigabytes(there),
                      "; check its sizes");
  }
}

void allow_memory_guards(bool allowed) { guards_allowed = allowed; }

MemoryGuard::MemoryGuard() : active_(guards_allowed) {
  if (!active_) return;
  CheckingAllocator& allocator = CheckingAllocator::instance();
  const std::scoped_lock lock(allocator.mutex);
  ++guards_here;
  if (allocator.guards++ > 0) return;
  allocator.inner = c10::GetCPUAllocator();
  c10::SetCPUAllocator(&allocator);
}

MemoryGuard::~MemoryGuard() {
  if (!active_) return;
  CheckingAllocator& allocator = CheckingAllocator::instance();
  const std::scoped_lock lock(allocator.mutex);
  --guards_here;
  if (--allocator.guards == 0) c10::SetCPUAllocator(allocator.inner);
}

}  // namespace tensordict::detail
