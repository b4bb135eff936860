#include <tensordict/nn/simd/widening.h>

#include <hwy/cache_control.h>

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tensordict/nn/simd/widening.cpp"
#include <hwy/foreach_target.h>
// This must follow it.
#include <tensordict/nn/simd/vector-inl.h>

HWY_BEFORE_NAMESPACE();
namespace tensordict::detail::HWY_NAMESPACE {
namespace {

constexpr int64_t kColumnsAtOnce = 4;
constexpr int64_t kRowsAtOnce = kRegisters / 8;
// So many rows of the input stay in the second cache while the weights pass them.
constexpr int64_t kRowsOfBlock = 64;

template <class Stored>
HWY_INLINE Floats widen(const std::uint16_t* from, int64_t left) {
  const hn::Rebind<std::uint16_t, decltype(kFloats)> halves;
  const auto bits = HWY_LIKELY(left >= kLanes) ? hn::LoadU(halves, from) : hn::LoadN(halves, from, left);
  const Floats wide = hn::PromoteTo(kFloats, hn::BitCast(hn::Rebind<Stored, decltype(kFloats)>(), bits));
  if constexpr (HWY_TARGET == HWY_SSE2 && std::is_same_v<Stored, hwy::float16_t>) {
    // Highway's stand-in for the instruction reads the exponent of infinities and NaN as any other.
    return hn::Or(wide, hn::IfThenElseZero(hn::Abs(wide) >= all(0x1p16F), hn::Inf(kFloats)));
  }
  return wide;
}

// `ahead` is as many weights as the tile has, for a later one. They are fetched meanwhile, since the processor's own
// prefetching stops at the end of each page.
template <class Stored, int64_t kRows, int64_t kColumns>
void multiply_tile(const WideningProduct& p, int64_t row, int64_t column, const std::uint16_t* ahead) {
  const float* in = p.in + row * p.depth;
  const std::uint16_t* weight = p.weight + column * p.depth;
  std::array<Floats, kRows * kColumns> sums;
#pragma GCC unroll 16
  for (int64_t i = 0; i < kRows * kColumns; ++i) sums[i] = all(0);
  const auto add = [&](int64_t k, int64_t left) HWY_ATTR {
#pragma GCC unroll 4
    for (int64_t c = 0; c < kColumns; ++c) {
      const Floats factor = widen<Stored>(weight + c * p.depth + k, left);
#pragma GCC unroll 4
      for (int64_t r = 0; r < kRows; ++r) {
        sums[r * kColumns + c] = hn::MulAdd(load(in + r * p.depth + k, left), factor, sums[r * kColumns + c]);
      }
    }
  };
  constexpr int64_t kLine = 32;  // weights
  int64_t k = 0;
  for (; k + kLanes <= p.depth; k += kLanes) {
    for (int64_t i = 0; i < kLanes * kColumns; i += kLine) hwy::Prefetch(ahead + k * kColumns + i);
    add(k, kLanes);
  }
  if (k < p.depth) add(k, p.depth - k);
#pragma GCC unroll 16
  for (int64_t i = 0; i < kRows * kColumns; ++i) {
    p.out[(row + i / kColumns) * p.out_row + column + i % kColumns] = hn::ReduceSum(kFloats, sums[i]);
  }
}

template <class Stored, int64_t kColumns>
void multiply_columns(const WideningProduct& p, int64_t row, int64_t end, int64_t column) {
  const std::uint16_t* ahead = p.weight + std::min(column + kColumns, p.columns - kColumns) * p.depth;
  for (; row + kRowsAtOnce <= end; row += kRowsAtOnce) {
    multiply_tile<Stored, kRowsAtOnce, kColumns>(p, row, column, ahead);
  }
  for (; row < end; ++row) multiply_tile<Stored, 1, kColumns>(p, row, column, ahead);
}

template <class Stored>
void multiply_as(const WideningProduct& p) {
  for (int64_t row = 0; row < p.rows; row += kRowsOfBlock) {
    const int64_t end = std::min(row + kRowsOfBlock, p.rows);
    int64_t column = 0;
    for (; column + kColumnsAtOnce <= p.columns; column += kColumnsAtOnce) {
      multiply_columns<Stored, kColumnsAtOnce>(p, row, end, column);
    }
    for (; column < p.columns; ++column) multiply_columns<Stored, 1>(p, row, end, column);
  }
}

void multiply_widening(const WideningProduct& p) {
  p.is_bfloat16 ? multiply_as<hwy::bfloat16_t>(p) : multiply_as<hwy::float16_t>(p);
}

WideningKernel widening_entry() { return multiply_widening; }

}  // namespace
}  // namespace tensordict::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensordict::detail {

HWY_EXPORT(widening_entry);
WideningKernel widening_kernel() { return HWY_DYNAMIC_DISPATCH(widening_entry)(); }

}  // namespace tensordict::detail
#endif
