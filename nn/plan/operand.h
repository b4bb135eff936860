#pragma once

// A plan's tensors, and loops over them.

#include <ATen/core/DimVector.h>
#include <c10/core/ScalarType.h>
#include <c10/util/ArrayRef.h>

#include <cstddef>
#include <vector>

namespace tensordict::detail {

/// A block of memory, which all views of one tensor share.
using BufferId = int;
constexpr BufferId kNoBuffer = -1;

struct Operand {
  BufferId buffer = kNoBuffer;
  int64_t offset = 0;  ///< In elements, as are the strides.
  at::ScalarType dtype = at::kFloat;
  at::DimVector sizes{};
  at::DimVector strides{};
  bool is_number = false;  ///< Whether it stands for a number, which gives way in ATen's promotion of dtypes.

  bool operator==(const Operand&) const = default;
  explicit operator bool() const { return buffer != kNoBuffer; }

  int64_t dim() const { return std::ssize(sizes); }
  int64_t numel() const;
  int64_t element_bytes() const { return static_cast<int64_t>(c10::elementSize(dtype)); }
  /// From its first element to the end of its last.
  int64_t span_bytes() const;
  bool is_contiguous() const;
  /// Its dimensions from the largest stride to the smallest.
  at::DimVector memory_order() const;
  /// Whether its elements fill their span, in any order.
  bool is_dense() const { return permuted(memory_order()).is_contiguous(); }

  Operand expanded(at::IntArrayRef to) const;
  Operand narrowed(int64_t along, int64_t start, int64_t length) const;
  Operand permuted(at::IntArrayRef order) const;
  Operand transposed(int64_t a = 0, int64_t b = 1) const;
  Operand unsqueezed(int64_t at) const;
  Operand selected(int64_t along, int64_t index) const;
  /// Whether `viewed` works.
  bool can_view(at::IntArrayRef shape) const;
  Operand viewed(at::IntArrayRef shape) const;
};

/// Gives operands of one shape as few dimensions as all of their strides allow, and one at least.
void collapse(const std::vector<Operand*>& operands);

/// Calls `visit` with the offset in each of `N` operands of every index into their first `dims` dimensions, of which
/// the first has `rows` elements.
template <std::size_t N>
class Loop {
 public:
  using Offsets = std::array<int64_t, N>;

  Loop(const std::array<Operand, N>& operands, int64_t dims) : levels_(dims) {
    for (int64_t dim = 0; dim < dims; ++dim) {
      levels_[dim].size = operands[0].sizes[dim];
      for (std::size_t i = 0; i < N; ++i) levels_[dim].steps[i] = operands[i] ? operands[i].strides[dim] : 0;
    }
  }

  bool empty() const { return levels_.empty(); }

  template <class Visit>
  void operator()(int64_t rows, const Visit& visit) const {
    if (levels_.empty()) return visit(Offsets{});
    descend(0, rows, {}, visit);
  }

 private:
  struct Level {
    int64_t size = 0;
    Offsets steps{};
  };

  template <class Visit>
  void descend(std::size_t depth, int64_t size, Offsets at, const Visit& visit) const {
    const Offsets steps = levels_[depth].steps;
    const bool is_last = depth + 1 == levels_.size();
    for (int64_t k = 0; k < size; ++k) {
      is_last ? visit(at) : descend(depth + 1, levels_[depth + 1].size, at, visit);
      for (std::size_t i = 0; i < N; ++i) at[i] += steps[i];
    }
  }

  std::vector<Level> levels_;
};

}  // namespace tensordict::detail
