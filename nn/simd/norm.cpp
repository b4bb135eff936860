#include <tensordict/nn/simd/norm.h>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tensordict/nn/simd/norm.cpp"
#include <hwy/foreach_target.h>
// This must follow it.
#include <tensordict/nn/simd/vector-inl.h>

HWY_BEFORE_NAMESPACE();
namespace tensordict::detail::HWY_NAMESPACE {
namespace {

void normalize_backward(const RowNorm& norm, const float* x, const float* grad, float* x_grad, float* weight_grad,
                        float* bias_grad, int64_t rows) {
  const auto [width, weight, bias, eps, centre, means, scales] = norm;
  const Floats share = all(1 / static_cast<float>(width));
  for (int64_t row = 0; row < rows; ++row, x += width, grad += width, x_grad += width) {
    Floats mean = all(means != nullptr ? means[row] : 0);
    if (centre && means == nullptr) {
      for (int64_t i = 0; i < width; i += kLanes) mean += load(x + i, width - i);
      mean = hn::SumOfLanes(kFloats, mean) * share;
    }
    Floats squares = all(0), grads = all(0), products = all(0);
    for (int64_t i = 0; i < width; i += kLanes) {
      const Floats apart = first_lanes(load(x + i, width - i) - mean, width - i, all(0));
      Floats weighted = load(grad + i, width - i);
      if (weight != nullptr) weighted *= load(weight + i, width - i);
      squares = hn::MulAdd(apart, apart, squares);
      products = hn::MulAdd(apart, weighted, products);
      grads += weighted;
    }
    const Floats scale = means != nullptr
                             ? all(scales[row])
                             : all(1) / hn::Sqrt(hn::MulAdd(hn::SumOfLanes(kFloats, squares), share, all(eps)));
    const Floats slope = hn::SumOfLanes(kFloats, products) * share * scale;
    const Floats level = centre ? hn::SumOfLanes(kFloats, grads) * share : all(0);
    for (int64_t i = 0; i < width; i += kLanes) {
      const int64_t left = width - i;
      const Floats normal = (load(x + i, left) - mean) * scale;
      Floats given = load(grad + i, left);
      if (weight_grad != nullptr) store(weight_grad + i, hn::MulAdd(given, normal, load(weight_grad + i, left)), left);
      if (bias_grad != nullptr) store(bias_grad + i, given + load(bias_grad + i, left), left);
      if (weight != nullptr) given *= load(weight + i, left);
      store(x_grad + i, hn::NegMulAdd(normal, slope, given - level) * scale, left);
    }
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
