#pragma once

#include <tensordict/core/support/message.h>

#include <ATen/core/DimVector.h>
#include <c10/util/ArrayRef.h>

#include <algorithm>
#include <iterator>
#include <string_view>

namespace tensordict::detail {

using Shape = at::DimVector;

inline bool starts_with(at::IntArrayRef sizes, at::IntArrayRef prefix) {
  if (prefix.size() > sizes.size()) return false;
  for (std::size_t i = 0; i < prefix.size(); ++i) {
    if (sizes[i] != prefix[i]) return false;
  }
  return true;
}

/// Whether both shapes are equal in every dimension but `free_dim`.
inline bool same_apart_from(at::IntArrayRef a, at::IntArrayRef b, int64_t free_dim) {
  if (a.size() != b.size()) return false;
  for (int64_t dim = 0; dim < std::ssize(a); ++dim) {
    if (a[dim] != b[dim] && dim != free_dim) return false;
  }
  return true;
}

/// `sizes` with its first `count` dimensions replaced by `prefix`.
inline Shape replace_prefix(at::IntArrayRef sizes, std::size_t count, at::IntArrayRef prefix) {
  Shape shape(prefix.begin(), prefix.end());
  shape.append(sizes.begin() + count, sizes.end());
  return shape;
}

inline Shape concat(at::IntArrayRef a, at::IntArrayRef b) { return replace_prefix(b, 0, a); }

inline bool broadcasts_to(at::IntArrayRef sizes, at::IntArrayRef target) {
  return sizes.size() <= target.size() && std::equal(sizes.rbegin(), sizes.rend(), target.rbegin(),
                                                     [](int64_t size, int64_t to) { return size == to || size == 1; });
}

/// `dim` counted from the front, among `count` places. Throws IndexError if it is out of range.
inline int64_t wrap_dim(std::string_view op, int64_t dim, at::IntArrayRef batch, int64_t count) {
  if (dim < -count || dim >= count) {
    fail<IndexError>(op, ": dimension ", dim, " is out of range for batch size ", batch);
  }
  return dim < 0 ? dim + count : dim;
}

inline int64_t wrap_dim(std::string_view op, int64_t dim, at::IntArrayRef batch) {
  return wrap_dim(op, dim, batch, std::ssize(batch));
}

inline void check_batch_size(std::string_view op, at::IntArrayRef batch) {
  int64_t product = 1;
  for (const int64_t size : batch) {
    if (size < 0) fail<ShapeError>(op, ": batch size ", batch, " has a negative dimension");
    if (__builtin_mul_overflow(product, std::max<int64_t>(size, 1), &product)) {
      fail<ShapeError>(op, ": batch size ", batch, " is too large");
    }
  }
}

}  // namespace tensordict::detail
