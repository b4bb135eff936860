#pragma once

// The CPU kernels that copy rows by number. They check nothing; `Tensor::index_select` is their reference.

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>

namespace tensordict::detail {

/// Row numbers. Only the bits in `mask` count, so that node ids serve as they are.
struct Rows {
  const int64_t* numbers;
  int64_t count;
  int64_t mask = -1;
};

/// Whether the kernels may touch the bytes of `tensor`: plain, contiguous CPU memory that autograd does not track.
bool is_raw(const at::Tensor& tensor);

/// `tensor` if it is raw, and otherwise a raw copy of its values. It is dense, and not on the meta device.
at::Tensor as_raw(const at::Tensor& tensor);

/// The bytes in one row of a contiguous tensor whose first `dims` dimensions number the rows.
int64_t row_bytes(const at::Tensor& tensor, std::size_t dims);

/// An uninitialised CPU tensor, made without a trip through the dispatcher or, if it is small, the allocator.
at::Tensor allocate(at::IntArrayRef sizes, at::ScalarType dtype);

/// The bytes of a raw tensor that is about to change, of which autograd is told.
std::byte* bytes_for_writing(const at::Tensor& tensor);
inline const std::byte* bytes_of(const at::Tensor& tensor) {
  return static_cast<const std::byte*>(tensor.const_data_ptr());
}

/// Starts loading the first few of `rows`, so that a `gather_rows` that follows soon need not wait for them.
void prefetch_rows(const std::byte* source, int64_t width, Rows rows);

/// Asks the system to back a large raw tensor with huge pages, under which its rows are quicker to reach at random.
void advise_huge_pages(const at::Tensor& tensor);

/// target[i] = source[rows[i]], on LibTorch's threads if there is much to copy.
void gather_rows(std::byte* target, const std::byte* source, int64_t width, Rows rows);

/// target[rows[i]] = source[i], in order, so the last of a repeated row wins.
void scatter_rows(std::byte* target, const std::byte* source, int64_t width, Rows rows);

}  // namespace tensordict::detail
