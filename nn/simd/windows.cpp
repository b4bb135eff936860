#include <tensordict/nn/simd/windows.h>

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tensordict/nn/simd/windows.cpp"
#include <hwy/foreach_target.h>
// This must follow it.
#include <tensordict/nn/simd/vector-inl.h>

HWY_BEFORE_NAMESPACE();
namespace tensordict::detail::HWY_NAMESPACE {
namespace {

// Fills `kVectors` vectors of c from `column`, of which the last has `left` lanes. A last tile that is short of rows
// repeats one.
template <int64_t kRows, int64_t kVectors, bool kPartial>
HWY_NOINLINE void indexed_tiles(const IndexedProduct& p, int64_t column, bool adds) {
  const int64_t left = kPartial ? p.columns - column : kLanes;
  for (int64_t row = 0; row < p.rows; row += kRows) {
    std::array<const float*, kRows> a{};
    std::array<Floats, kRows * kVectors> sums;
#pragma GCC unroll 8
    for (int64_t r = 0; r < kRows; ++r) a[r] = p.a + p.a_rows[std::min(row + r, p.rows - 1)];
#pragma GCC unroll 24
    for (int64_t i = 0; i < kRows * kVectors; ++i)
      sums[i] = p.bias != nullptr ? load(p.bias + column + i % kVectors * kLanes, left) : all(0);
    const float* b = p.b + column;
    for (const std::int32_t *at = p.a_depth, *end = at + p.depth; at < end; ++at, b += p.b_row) {
      std::array<Floats, kVectors> factors;
#pragma GCC unroll 4
      for (int64_t v = 0; v < kVectors; ++v) factors[v] = kPartial ? hn::LoadN(kFloats, b, left) : load(b + v * kLanes);
      const int64_t offset = *at;
#pragma GCC unroll 24
      for (int64_t i = 0; i < kRows * kVectors; ++i)
        sums[i] = hn::MulAdd(all(a[i / kVectors][offset]), factors[i % kVectors], sums[i]);
    }
#pragma GCC unroll 8
    for (int64_t r = 0; r < kRows; ++r) {
      if (row + r >= p.rows) break;
      float* c = p.c + column + (p.c_rows != nullptr ? p.c_rows[row + r] : (row + r) * p.columns);
#pragma GCC unroll 4
      for (int64_t v = 0; v < kVectors; ++v) {
        const Floats sum = sums[r * kVectors + v];
        store(c + v * kLanes, adds ? sum + load(c + v * kLanes, left) : sum, left);
      }
    }
  }
}

void multiply_indexed(const IndexedProduct& whole) {
  constexpr int64_t kWidest = kRegisters / 8;
  // So many floats of b stay in the first cache while the rows pass.
  constexpr int64_t kCachedFloats = 6 << 10;
  const int64_t most = kCachedFloats / std::min(round_up(whole.columns, kLanes), kWidest * kLanes);
  const int64_t parts = (whole.depth + most - 1) / most;
  for (int64_t part = 0; part < parts; ++part) {
    const int64_t first = whole.depth * part / parts;
    IndexedProduct p = whole;
    p.depth = whole.depth * (part + 1) / parts - first;
    p.a_depth += first;
    p.b += first * p.b_row;
    if (part > 0) p.bias = nullptr;
    const bool adds = part > 0 || p.c_rows != nullptr;
    int64_t column = 0;
    for (; column + kWidest * kLanes <= p.columns; column += kWidest * kLanes)
      indexed_tiles<6, kWidest, false>(p, column, adds);
    if constexpr (kWidest > 2) {
      for (; column + 2 * kLanes <= p.columns; column += 2 * kLanes) indexed_tiles<8, 2, false>(p, column, adds);
    }
    for (; column + kLanes <= p.columns; column += kLanes) indexed_tiles<8, 1, false>(p, column, adds);
    if (column < p.columns) indexed_tiles<8, 1, true>(p, column, adds);
  }
}

const WindowKernels* window_table() {
  static constexpr WindowKernels kTable{multiply_indexed};
  return &kTable;
}

}  // namespace
}  // namespace tensordict::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensordict::detail {

HWY_EXPORT(window_table);
const WindowKernels* window_kernels() { return HWY_DYNAMIC_DISPATCH(window_table)(); }

}  // namespace tensordict::detail
#endif
