#include "support/allocations.h"

#include <cstdlib>
#include <new>

namespace {

thread_local tensordict::testing::Allocations counted;

}  // namespace

tensordict::testing::Allocations tensordict::testing::allocations() { return counted; }

// NOLINTBEGIN(cppcoreguidelines-no-malloc)
void* operator new(std::size_t size, const std::nothrow_t& /*tag*/) noexcept {
  ++counted.calls;
  counted.bytes += static_cast<int64_t>(size);
  return std::malloc(size == 0 ? 1 : size);
}

void* operator new(std::size_t size) {
  void* memory = operator new(size, std::nothrow);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}

void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*size*/) noexcept { std::free(memory); }
// NOLINTEND(cppcoreguidelines-no-malloc)
