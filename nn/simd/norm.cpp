#include <tensordict/nn/simd/norm.h>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tensordict/nn/simd/norm.cpp"
#include <hwy/foreach_target.h>
// This must follow it.
#include <tensordict/nn/simd/rows-inl.h>

HWY_BEFORE_NAMESPACE();
namespace tensordict::detail::HWY_NAMESPACE {
namespace {

void normalize_backward(const RowNorm& norm, const float* x, const float* grad, float* x_grad, float* weight_grad,
                        float* bias_grad, int64_t rows) {
  const int64_t width = norm.width;
  const float* const weight = norm.weight;
  const Floats share = all(1 / static_cast<float>(width));
  for (int64_t first = 0; first < rows;
       first += kLanes, x += kLanes * width, grad += kLanes * width, x_grad += kLanes * width) {
    const int64_t count = std::min(kLanes, rows - first);
    const RowStatistics statistics = norm.means != nullptr ? RowStatistics{RowNumbers(load(norm.means + first, count)),
                                                                           RowNumbers(load(norm.scales + first, count))}
                                                           : row_statistics(norm, x, count);
    const auto normal = [&](int64_t row, int64_t i, int64_t left) HWY_ATTR {
      return (load(x + row * width + i, left) - statistics.means[row]) * statistics.scales[row];
    };
    const auto pull = [&](int64_t row, int64_t i, int64_t left) HWY_ATTR {
      return weight != nullptr ? load(grad + row * width + i, left) * load(weight + i, left)
                               : load(grad + row * width + i, left);
    };
    const RowNumbers levels(norm.centre ? sum_rows(count, width, pull) * share : all(0));
    const RowNumbers slopes(share * sum_rows(count, width, [&](int64_t row, int64_t i, int64_t left) HWY_ATTR {
                              return pull(row, i, left) * normal(row, i, left);
                            }));
    const auto finish_columns = [&](int64_t i, int64_t left) HWY_ATTR {
      const Floats factor = weight != nullptr ? load(weight + i, left) : all(1);
      Floats products = all(0), grads = all(0);
      for (int64_t row = 0; row < count; ++row) {
        const Floats given = load(grad + row * width + i, left), own = normal(row, i, left);
        products = hn::MulAdd(given, own, products);
        grads += given;
        store(x_grad + row * width + i,
              hn::NegMulAdd(own, slopes[row], given * factor - levels[row]) * statistics.scales[row], left);
      }
      if (weight_grad != nullptr) store(weight_grad + i, products + load(weight_grad + i, left), left);
      if (bias_grad != nullptr) store(bias_grad + i, grads + load(bias_grad + i, left), left);
    };
    int64_t i = 0;
    for (; i + kLanes <= width; i += kLanes) finish_columns(i, kLanes);
    if (i < width) finish_columns(i, width - i);
  }
}

void rotate(const float* cos, const float* sin, int64_t half, float direction, const float* in, float* out,
            int64_t rows) {
  for (int64_t i = 0; i < half; i += kLanes) {
    const int64_t left = half - i;
    const Floats along = load(cos + i, left);
    const Floats across = load(sin + i, left) * all(direction);
    for (int64_t at = i; at < rows * 2 * half; at += 2 * half) {
      const Floats first = load(in + at, left);
      const Floats second = load(in + at + half, left);
      store(out + at, hn::NegMulAdd(second, across, first * along), left);
      store(out + at + half, hn::MulAdd(first, across, second * along), left);
    }
  }
}

const NormKernels* norm_table() {
  static constexpr NormKernels kTable{normalize_backward, rotate};
  return &kTable;
}

}  // namespace
}  // namespace tensordict::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensordict::detail {

HWY_EXPORT(norm_table);
const NormKernels* norm_kernels() { return HWY_DYNAMIC_DISPATCH(norm_table)(); }

}  // namespace tensordict::detail
#endif
