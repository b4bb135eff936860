#pragma once

// A plan's tensors, and loops over them.

#include <ATen/core/DimVector.h>
#include <ATen/core/Tensor.h>

#include <array>
#include <cstddef>
#include <functional>

namespace tensordict::detail {

struct Execution {
  std::byte* arena;
  bool may_use_threads;
};
using PlanStep = std::function<void(const Execution&)>;

/// That of a constant, or a distance into whichever arena the plan runs in.
struct Address {
  std::byte* fixed = nullptr;
  std::ptrdiff_t offset = 0;

  template <class T>
  T* in(const Execution& execution) const {
    return reinterpret_cast<T*>((fixed != nullptr ? fixed : execution.arena) + offset);
  }
};

struct Operand {
  Address place{};
  at::ScalarType dtype = at::kFloat;
  at::DimVector sizes{};
  at::DimVector strides{};

  static Operand contiguous(Address place, at::ScalarType dtype, at::IntArrayRef sizes);

  int64_t dim() const { return std::ssize(sizes); }
  int64_t numel() const;
  bool is_contiguous() const;
  /// How far apart the rows of its last dimension lie, if that is the same throughout.
  std::optional<int64_t> row_stride() const;
  Operand expanded(at::IntArrayRef to) const;
  Operand narrowed(int64_t along, int64_t start, int64_t length) const;
  /// A tensor on the same memory.
  at::Tensor tensor(const Execution& execution) const;
};

/// Visits `N` operands of one shape, in runs that are as long as their strides allow.
template <std::size_t N>
class Loop {
 public:
  using Offsets = std::array<int64_t, N>;

  explicit Loop(const std::array<Operand, N>& operands) {
    for (int64_t dim = 0; dim < operands[0].dim(); ++dim) {
      Level level{operands[0].sizes[dim], {}};
      if (level.size == 1) continue;
      bool joins = !outer_.empty();
      for (std::size_t i = 0; i < N; ++i) {
        level.steps[i] = operands[i].strides[dim];
        joins = joins && outer_.back().steps[i] == level.steps[i] * level.size;
      }
      if (joins) level.size *= outer_.pop_back_val().size;
      outer_.push_back(level);
    }
    if (!outer_.empty()) inner_ = outer_.pop_back_val();
  }

  int64_t count() const { return inner_.size; }
  const Offsets& steps() const { return inner_.steps; }

  /// Calls `visit` with each run's distance from each operand's start, in elements.
  template <class Visit>
  void for_each_run(const Visit& visit) const {
    if (outer_.empty()) return visit(Offsets{});
    descend(0, {}, visit);
  }

 private:
  struct Level {
    int64_t size;
    Offsets steps;
  };

  template <class Visit>
  void descend(std::size_t depth, Offsets at, const Visit& visit) const {
    const Level& level = outer_[depth];
    for (int64_t k = 0; k < level.size; ++k) {
      depth + 1 == outer_.size() ? visit(at) : descend(depth + 1, at, visit);
      for (std::size_t i = 0; i < N; ++i) at[i] += level.steps[i];
    }
  }

  c10::SmallVector<Level, 2> outer_;
  Level inner_{1, {}};
};

}  // namespace tensordict::detail
