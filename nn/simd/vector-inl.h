// A vector of floats of the instruction set being compiled, and its ways to and from memory.

#if defined(TENSORDICT_SIMD_VECTOR_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TENSORDICT_SIMD_VECTOR_INL_H
#undef TENSORDICT_SIMD_VECTOR_INL_H
#else
#define TENSORDICT_SIMD_VECTOR_INL_H
#endif

#include <hwy/highway.h>

#include <array>
#include <cstdint>

HWY_BEFORE_NAMESPACE();
namespace tensordict::detail::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr hn::ScalableTag<float> kFloats;
/// Has the arithmetic and comparison operators.
using Floats = hn::Vec<hn::ScalableTag<float>>;
inline constexpr int64_t kLanes = hn::MaxLanes(kFloats);
inline constexpr int64_t kRegisters = HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_SSE2 ? 16 : 32;

constexpr int64_t round_up(int64_t count, int64_t unit) { return (count + unit - 1) / unit * unit; }

HWY_INLINE Floats all(float value) { return hn::Set(kFloats, value); }
HWY_INLINE Floats load(const float* from) { return hn::LoadU(kFloats, from); }
HWY_INLINE void store(float* to, Floats value) { hn::StoreU(value, kFloats, to); }

/// These touch no more than the `left` floats that remain of an array. The lanes beyond them are loaded as zeros.
HWY_INLINE Floats load(const float* from, int64_t left) {
  return HWY_LIKELY(left >= kLanes) ? load(from) : hn::LoadN(kFloats, from, left);
}
HWY_INLINE void store(float* to, Floats value, int64_t left) {
  if (HWY_LIKELY(left >= kLanes)) {
    store(to, value);
  } else {
    hn::StoreN(value, kFloats, to, left);
  }
}

/// `value`, with `other` in the lanes from `left` on.
HWY_INLINE Floats first_lanes(Floats value, int64_t left, Floats other) {
  return HWY_LIKELY(left >= kLanes) ? value : hn::IfThenElse(hn::FirstN(kFloats, left), value, other);
}

/// Lane i of the result is the sum of the lanes of `rows[i]`.
HWY_INLINE Floats sum_each(std::array<Floats, kLanes>& rows) {
#pragma GCC unroll 4
  for (int64_t count = kLanes / 2; count > 0; count /= 2) {
#pragma GCC unroll 8
    for (int64_t i = 0; i < count; ++i)
      rows[i] =
          hn::ConcatEven(kFloats, rows[2 * i + 1], rows[2 * i]) + hn::ConcatOdd(kFloats, rows[2 * i + 1], rows[2 * i]);
  }
  return rows[0];
}

/// A number for each of `kLanes` rows.
struct RowNumbers {
  RowNumbers() = default;
  HWY_INLINE explicit RowNumbers(Floats lanes) { store(numbers.data(), lanes); }
  HWY_INLINE Floats operator[](int64_t row) const { return all(numbers[row]); }

  std::array<float, kLanes> numbers{};
};

/// For each of up to `kLanes` rows, the sum of `term(row, i, left)` over its vectors. Together, the rows share the work
/// of adding across lanes, and none waits for its own sum.
template <class Term>
HWY_INLINE Floats sum_rows(int64_t rows, int64_t width, const Term& term) {
  std::array<Floats, kLanes> sums;
  const int64_t whole = width / kLanes * kLanes;
  for (int64_t row = 0; row < kLanes; ++row) {
    Floats sum = all(0);
    if (row < rows) {
      for (int64_t i = 0; i < whole; i += kLanes) sum += term(row, i, kLanes);
      if (whole < width) sum += first_lanes(term(row, whole, width - whole), width - whole, all(0));
    }
    sums[row] = sum;
  }
  return sum_each(sums);
}

/// Transposes the `count` rows that `read(i)` gives, and hands the first `columns` of the result to `write(i, row)`.
template <int64_t kCount, int64_t kColumns, class Read, class Write>
HWY_INLINE void transpose_at_most(const Read& read, int64_t count, const Write& write, int64_t columns) {
  std::array<Floats, kLanes> rows;
#pragma GCC unroll 16
  for (int64_t i = 0; i < kLanes; ++i) rows[i] = i < kCount && i < count ? read(i) : all(0);
  // Each round rotates the bits of every float's place in the square by one.
#pragma GCC unroll 4
  for (int64_t round = 1; round < kLanes; round *= 2) {
    std::array<Floats, kLanes> next;
#pragma GCC unroll 8
    for (int64_t i = 0; i < kLanes / 2; ++i) {
      next[i] = hn::ConcatEven(kFloats, rows[2 * i + 1], rows[2 * i]);
      next[i + kLanes / 2] = hn::ConcatOdd(kFloats, rows[2 * i + 1], rows[2 * i]);
    }
#pragma GCC unroll 16
    for (int64_t i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
#pragma GCC unroll 16
  for (int64_t i = 0; i < kColumns; ++i) {
    if (i < columns) write(i, rows[i]);
  }
}

/// The same for up to `kLanes` of each. Half as many leave the compiler part of the work to drop.
template <class Read, class Write>
HWY_INLINE void transpose_rows(const Read& read, int64_t count, const Write& write, int64_t columns) {
  if (count <= kLanes / 2) return transpose_at_most<kLanes / 2, kLanes>(read, count, write, columns);
  if (columns <= kLanes / 2) return transpose_at_most<kLanes, kLanes / 2>(read, count, write, columns);
  transpose_at_most<kLanes, kLanes>(read, count, write, columns);
}

/// Transposes a square of `kLanes` rows.
HWY_INLINE void transpose_square(const float* from, int64_t from_row, float* to, int64_t to_row) {
  transpose_rows([=](int64_t i) HWY_ATTR { return load(from + i * from_row); }, kLanes,
                 [=](int64_t i, Floats row) HWY_ATTR { store(to + i * to_row, row); }, kLanes);
}

/// Transposes up to a square. Of each row of the result it writes `written` floats, by default `rows`; the rest are 0.
HWY_INLINE void transpose_part(const float* from, int64_t from_row, float* to, int64_t to_row, int64_t rows,
                               int64_t columns, int64_t written = 0) {
  if (rows == kLanes && columns == kLanes) return transpose_square(from, from_row, to, to_row);
  transpose_rows([=](int64_t i) HWY_ATTR { return load(from + i * from_row, columns); }, rows,
                 [=](int64_t i, Floats row) HWY_ATTR { store(to + i * to_row, row, written > 0 ? written : rows); },
                 columns);
}

}  // namespace tensordict::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
