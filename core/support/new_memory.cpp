#include <tensordict/core/support/new_memory.h>

#include <c10/core/CPUAllocator.h>
#include <c10/core/alignment.h>

#include <cstdint>
#include <cstdlib>

namespace tensordict::detail {
namespace {

/// The byte before a block says how far into its allocation it lies.
void free_block(void* data) {
  auto* const block = static_cast<std::uint8_t*>(data);
  std::free(block - block[-1]);
}

}  // namespace

c10::Storage new_memory(std::size_t bytes) {
  constexpr std::size_t kAlwaysMapped = std::size_t{32} << 20;  // by malloc, so there is nothing to reuse
  c10::Allocator* const allocator = c10::GetCPUAllocator();
  // A program's own allocator, and a profiler, see every tensor. LibTorch also reports a lack of memory.
  const bool is_ours =
      bytes < kAlwaysMapped && allocator == c10::GetDefaultCPUAllocator() && !c10::memoryProfilingEnabled();
  auto* const start = is_ours ? static_cast<std::uint8_t*>(std::malloc(bytes + c10::gAlignment)) : nullptr;
  if (start == nullptr)
    return {c10::Storage::use_byte_size_t(), static_cast<int64_t>(bytes), allocator, /*resizable=*/true};
  const auto offset =
      static_cast<std::uint8_t>(c10::gAlignment - reinterpret_cast<std::uintptr_t>(start) % c10::gAlignment);
  std::uint8_t* const block = start + offset;
  block[-1] = offset;
  return {c10::Storage::use_byte_size_t(), bytes, c10::DataPtr(block, block, free_block, at::kCPU), allocator,
          /*resizable=*/true};
}

}  // namespace tensordict::detail
