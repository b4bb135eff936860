#include <tensordict/core/index/row_kernel.h>
#include <tensordict/core/support/new_memory.h>
#include <tensordict/core/support/raw_memory.h>

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/variable.h>

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <memory>

namespace tensordict::detail {
namespace {

constexpr int64_t kCacheLine = 64;
constexpr int64_t kRowsAhead = 32;
// Past the first lines of a row, the hardware prefetcher follows on its own.
constexpr int64_t kPrefetchedBytes = 8 * kCacheLine;
constexpr int64_t kBytesPerThread = int64_t{1} << 17;

// A memcpy of a size known at compile time is a few moves; a call to the real one costs more than a short row.
template <int64_t Width>
struct Exactly {
  static constexpr int64_t width() { return Width; }
  static void copy(std::byte* to, const std::byte* from) { std::memcpy(to, from, Width); }
};

/// Any width from `Half` to twice that, as two copies that overlap.
template <int64_t Half>
struct Between {
  int64_t bytes;
  int64_t width() const { return bytes; }
  void copy(std::byte* to, const std::byte* from) const {
    std::memcpy(to, from, Half);
    std::memcpy(to + bytes - Half, from + bytes - Half, Half);
  }
};

struct Wide {
  int64_t bytes;
  int64_t width() const { return bytes; }
  void copy(std::byte* to, const std::byte* from) const { std::memcpy(to, from, bytes); }
};

template <class Action>
void with_copier(int64_t width, Action action) {
  switch (width) {
    case 0:
      return;
    case 1:
      return action(Exactly<1>{});
    case 4:
      return action(Exactly<4>{});
    case 8:
      return action(Exactly<8>{});
    case 16:
      return action(Exactly<16>{});
    case 32:
      return action(Exactly<32>{});
    case 64:
      return action(Exactly<64>{});
    case 96:
      return action(Exactly<96>{});
    case 128:
      return action(Exactly<128>{});
    case 256:
      return action(Exactly<256>{});
    default:
      break;
  }
  if (width < 4) return action(Between<2>{width});
  if (width < 8) return action(Between<4>{width});
  if (width < 16) return action(Between<8>{width});
  if (width < 32) return action(Between<16>{width});
  if (width < 64) return action(Between<32>{width});
  if (width < 128) return action(Between<64>{width});
  if (width < 256) return action(Between<128>{width});
  return action(Wide{width});
}

void prefetch_row(const std::byte* row, int64_t width) {
  const int64_t fetched = std::min(width, kPrefetchedBytes);
  for (int64_t offset = 0; offset < fetched; offset += kCacheLine) __builtin_prefetch(row + offset);
  // Rows of these widths start where a line does, or lie within one.
  if (width % kCacheLine != 0 && (width & (width - 1)) != 0) __builtin_prefetch(row + fetched - 1);
}

void gather_serial(std::byte* target, const std::byte* source, int64_t width, Rows rows) {
  with_copier(width, [=](auto copier) {
    const auto row = [=](int64_t i) { return source + (rows.numbers[i] & rows.mask) * copier.width(); };
    int64_t i = 0;
    for (; i + kRowsAhead < rows.count; ++i) {
      prefetch_row(row(i + kRowsAhead), copier.width());
      copier.copy(target + i * copier.width(), row(i));
    }
    for (; i < rows.count; ++i) copier.copy(target + i * copier.width(), row(i));
  });
}

}  // namespace

bool is_raw(const at::Tensor& tensor) {
  // The key set says where it is without the further branches of `is_cpu`, which show in a stack of many small leaves.
  const bool on_cpu = tensor.key_set().has_backend(c10::BackendComponent::CPUBit);
  if (!on_cpu || !is_plain_memory(tensor) || !tensor.is_contiguous()) return false;
  const auto* history = static_cast<torch::autograd::AutogradMeta*>(tensor.unsafeGetTensorImpl()->autograd_meta());
  if (history == nullptr) return true;
  return history->fw_grad_ == nullptr && !(history->requires_grad() && c10::GradMode::is_enabled());
}

at::Tensor as_raw(const at::Tensor& tensor) {
  if (is_raw(tensor)) return tensor;
  at::Tensor values = tensor.detach();
  if (is_raw(values)) return values;
  // A recording must see the copy being made, to know that its values are then read.
  return (is_recording ? at::empty(values.sizes(), values.scalar_type())
                       : allocate(values.sizes(), values.scalar_type()))
      .copy_(values);
}

int64_t row_bytes(const at::Tensor& tensor, std::size_t dims) {
  auto bytes = static_cast<int64_t>(tensor.itemsize());
  for (const int64_t size : tensor.sizes().slice(dims)) bytes *= size;
  return bytes;
}

at::Tensor allocate(at::IntArrayRef sizes, at::ScalarType dtype) {
  at::detail::check_size_nonnegative(sizes);
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      new_memory(at::detail::computeStorageNbytesContiguous(sizes, c10::elementSize(dtype))),
      c10::DispatchKeySet(c10::DispatchKey::CPU), c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  return tensor;
}

std::byte* bytes_for_writing(const at::Tensor& tensor) {
  tensor.unsafeGetTensorImpl()->bump_version();
  return static_cast<std::byte*>(tensor.mutable_data_ptr());
}

void prefetch_rows(const std::byte* source, int64_t width, Rows rows) {
  for (int64_t i = 0; i < std::min(rows.count, kRowsAhead); ++i) {
    prefetch_row(source + (rows.numbers[i] & rows.mask) * width, width);
  }
}

void advise_huge_pages([[maybe_unused]] const at::Tensor& tensor) {
#ifdef MADV_HUGEPAGE
  constexpr std::size_t kHugePage = std::size_t{2} << 20;
  void* start = tensor.mutable_data_ptr();
  std::size_t bytes = tensor.nbytes();
  // It is only advice, so a refusal does no harm.
  if (std::align(kHugePage, kHugePage, start, bytes) != nullptr)
    madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

void gather_rows(std::byte* target, const std::byte* source, int64_t width, Rows rows) {
  // A short row still costs a whole cache line.
  const int64_t cost = std::max(width, kCacheLine);
  if (rows.count * cost < 2 * kBytesPerThread) return gather_serial(target, source, width, rows);
  at::parallel_for(0, rows.count, std::max<int64_t>(kBytesPerThread / cost, 1), [=](int64_t begin, int64_t end) {
    gather_serial(target + begin * width, source, width, {rows.numbers + begin, end - begin, rows.mask});
  });
}

void scatter_rows(std::byte* target, const std::byte* source, int64_t width, Rows rows) {
  with_copier(width, [=](auto copier) {
    for (int64_t i = 0; i < rows.count; ++i) {
      copier.copy(target + (rows.numbers[i] & rows.mask) * copier.width(), source + i * copier.width());
    }
  });
}

}  // namespace tensordict::detail
