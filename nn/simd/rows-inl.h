// The norms and the softmax of dense.h.

#if defined(TENSORDICT_SIMD_ROWS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TENSORDICT_SIMD_ROWS_INL_H
#undef TENSORDICT_SIMD_ROWS_INL_H
#else
#define TENSORDICT_SIMD_ROWS_INL_H
#endif

#include <tensordict/nn/simd/dense.h>
#include <tensordict/nn/simd/math-inl.h>

#include <algorithm>
#include <cmath>

HWY_BEFORE_NAMESPACE();
namespace tensordict::detail::HWY_NAMESPACE {

struct RowStatistics {
  RowNumbers means;
  RowNumbers scales;
};

/// Of up to `kLanes` rows.
HWY_INLINE RowStatistics row_statistics(const RowNorm& norm, const float* in, int64_t rows) {
  const int64_t width = norm.width;
  const Floats count = all(static_cast<float>(width));
  const auto value = [=](int64_t row, int64_t i, int64_t left) HWY_ATTR { return load(in + row * width + i, left); };
  const RowNumbers means(norm.centre ? sum_rows(rows, width, value) / count : all(0));
  const Floats squares = sum_rows(rows, width, [&](int64_t row, int64_t i, int64_t left) HWY_ATTR {
    const Floats apart = value(row, i, left) - means[row];
    return apart * apart;
  });
  return {means, RowNumbers(all(1) / hn::Sqrt(squares / count + all(norm.eps)))};
}

inline void normalize(const RowNorm& norm, const float* in, float* out, int64_t rows) {
  const auto [width, weight, bias, eps, centre, means, scales] = norm;
  for (int64_t first = 0; first < rows; first += kLanes, in += kLanes * width) {
    const int64_t count = std::min(kLanes, rows - first);
    const RowStatistics statistics = row_statistics(norm, in, count);
    if (means != nullptr) {
      std::copy_n(statistics.means.numbers.data(), count, means + first);
      std::copy_n(statistics.scales.numbers.data(), count, scales + first);
    }
    for (int64_t row = 0; row < count; ++row, out += width) {
      const Floats mean = statistics.means[row], scale = statistics.scales[row];
      for (int64_t i = 0; i < width; i += kLanes) {
        Floats x = (load(in + row * width + i, width - i) - mean) * scale;
        if (weight != nullptr) x *= load(weight + i, width - i);
        if (bias != nullptr) x += load(bias + i, width - i);
        store(out + i, x, width - i);
      }
    }
  }
}

inline void softmax(const float* in, float* out, int64_t rows, int64_t width, bool logarithm) {
  for (int64_t row = 0; row < rows; ++row, in += width, out += width) {
    // A NaN that this misses still reaches the total.
    Floats best = all(-kInfinity);
    for (int64_t i = 0; i < width; i += kLanes)
      best = hn::Max(best, first_lanes(load(in + i, width - i), width - i, best));
    best = hn::MaxOfLanes(kFloats, best);
    Floats total = all(0);
    for (int64_t i = 0; i < width; i += kLanes) {
      const Floats behind = first_lanes(load(in + i, width - i) - best, width - i, all(-kInfinity));
      const Floats weight = exp(behind);
      total += weight;
      store(out + i, logarithm ? behind : weight, width - i);
    }
    const float sum = hn::ReduceSum(kFloats, total);
    const Floats scale = all(logarithm ? 1 : 1 / sum);
    const Floats shift = all(logarithm ? -std::log(sum) : 0);
    for (int64_t i = 0; i < width; i += kLanes)
      store(out + i, hn::MulAdd(load(out + i, width - i), scale, shift), width - i);
  }
}

}  // namespace tensordict::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
