// The innermost loops of a matrix product: tiles of the result that stay in registers through the whole depth.

#if defined(TENSORDICT_SIMD_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TENSORDICT_SIMD_TILE_INL_H
#undef TENSORDICT_SIMD_TILE_INL_H
#else
#define TENSORDICT_SIMD_TILE_INL_H
#endif

#include <tensordict/nn/simd/dense.h>
#include <tensordict/nn/simd/math-inl.h>

#include <algorithm>
#include <utility>

HWY_BEFORE_NAMESPACE();
namespace tensordict::detail::HWY_NAMESPACE {

// The largest tile takes three quarters of the registers.
inline constexpr int64_t kTileRows = 6;
inline constexpr int64_t kTileVectors = kRegisters / 8;
/// The columns of b that one pass of tiles covers.
inline constexpr int64_t kPanel = kTileVectors * kLanes;

template <int64_t kRows, int64_t kVectors, bool kPartial>
HWY_INLINE void add_outer_product(Floats* sums, const float* a, int64_t a_row, const float* b, int64_t left) {
  std::array<Floats, kVectors> factors;
#pragma GCC unroll 4
  for (int64_t v = 0; v < kVectors; ++v) factors[v] = kPartial ? hn::LoadN(kFloats, b, left) : load(b + v * kLanes);
#pragma GCC unroll 8
  for (int64_t r = 0; r < kRows; ++r) {
    const Floats factor = all(a[r * a_row]);
#pragma GCC unroll 4
    for (int64_t v = 0; v < kVectors; ++v)
      sums[r * kVectors + v] = hn::MulAdd(factor, factors[v], sums[r * kVectors + v]);
  }
}

// Fills the rows from `row` to `end` of c, in `kVectors` vectors from `column`, at which `b` points. A partial tile has
// the last columns, fewer than a vector.
template <int64_t kRows, int64_t kVectors, bool kPartial>
void tiles(const DenseProduct& p, int64_t row, int64_t end, int64_t column, const float* b, int64_t b_row) {
  constexpr int64_t kSums = kRows * kVectors;
  // A small tile takes the depth in several strands, as eight multiply-adds must be under way to keep a core busy.
  constexpr int64_t kStrands = kSums >= 8 ? 1 : kSums >= 4 ? 2 : 4;
  const int64_t left = kPartial ? p.columns - column : kLanes;
  const int64_t a_row = p.a_row;
  const int64_t a_column = p.a_column;
  const int64_t c_row = p.c_row;
  for (; row < end; row += kRows) {
    std::array<Floats, kStrands * kSums> sums;
#pragma GCC unroll 4
    for (int64_t v = 0; v < kVectors; ++v)
      sums[v] = p.bias != nullptr ? load(p.bias + column + v * kLanes, left) : all(0);
#pragma GCC unroll 24
    for (int64_t i = kVectors; i < kStrands * kSums; ++i) sums[i] = i < kSums ? sums[i % kVectors] : all(0);

    const float* a = p.a + row * a_row;
    const float* factors = b;
    int64_t depth = p.depth;
    for (; depth >= kStrands; depth -= kStrands) {
#pragma GCC unroll 4
      for (int64_t strand = 0; strand < kStrands; ++strand, a += a_column, factors += b_row)
        add_outer_product<kRows, kVectors, kPartial>(&sums[strand * kSums], a, a_row, factors, left);
    }
    if constexpr (kStrands > 1) {
#pragma GCC unroll 1
      for (; depth > 0; --depth, a += a_column, factors += b_row)
        add_outer_product<kRows, kVectors, kPartial>(sums.data(), a, a_row, factors, left);
#pragma GCC unroll 24
      for (int64_t i = kSums; i < kStrands * kSums; ++i) sums[i % kSums] += sums[i];
    }

    float* c = p.c + row * c_row + column;
    if (p.accumulate) {
#pragma GCC unroll 24
      for (int64_t i = 0; i < kSums; ++i) sums[i] += load(c + i / kVectors * c_row + i % kVectors * kLanes, left);
    }
    if (p.relu) {
#pragma GCC unroll 24
      for (int64_t i = 0; i < kSums; ++i) sums[i] = relu(sums[i]);
    }
#pragma GCC unroll 24
    for (int64_t i = 0; i < kSums; ++i) store(c + i / kVectors * c_row + i % kVectors * kLanes, sums[i], left);
  }
}

template <int64_t kVectors, bool kPartial>
HWY_INLINE void all_rows(const DenseProduct& p, int64_t column, const float* b, int64_t b_row) {
  static constexpr std::array kByRows{tiles<1, kVectors, kPartial>, tiles<2, kVectors, kPartial>,
                                      tiles<3, kVectors, kPartial>, tiles<4, kVectors, kPartial>,
                                      tiles<5, kVectors, kPartial>, tiles<6, kVectors, kPartial>};
  static_assert(kByRows.size() == kTileRows);
  const int64_t whole = p.rows <= kTileRows ? 0 : (p.rows - 1) / kTileRows * kTileRows;
  if (whole > 0) kByRows.back()(p, 0, whole, column, b, b_row);
  kByRows[p.rows - whole - 1](p, whole, p.rows, column, b, b_row);
}

/// Fills up to `kPanel` columns of c from `column`, at which `b` points. There is a row at least.
HWY_INLINE void multiply_panel(const DenseProduct& p, int64_t column, const float* b, int64_t b_row) {
  const int64_t width = p.columns - column;
  if (width >= kPanel) return all_rows<kTileVectors, false>(p, column, b, b_row);
  int64_t done = 0;
  if (kTileVectors > 2 && width >= 2 * kLanes) {
    all_rows<2, false>(p, column, b, b_row);
    done += 2 * kLanes;
  }
  if (width - done >= kLanes) {
    all_rows<1, false>(p, column + done, b + done, b_row);
    done += kLanes;
  }
  if (done < width) all_rows<1, true>(p, column + done, b + done, b_row);
}

}  // namespace tensordict::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
