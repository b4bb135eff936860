#include <tensordict/nn/simd/learning.h>

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tensordict/nn/simd/learning.cpp"
#include <hwy/foreach_target.h>
// This must follow it.
#include <tensordict/nn/simd/math-inl.h>

HWY_BEFORE_NAMESPACE();
namespace tensordict::detail::HWY_NAMESPACE {
namespace {

float sum_of_squares(const float* values, int64_t count) {
  Floats sum = all(0);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats x = load(values + i, count - i);
    sum = hn::MulAdd(x, x, sum);
  }
  return hn::ReduceSum(kFloats, sum);
}

void adam(const AdamStep& step) {
  const AdamStep s = step;  // which the stores cannot change
  const auto flushed = [](Floats x) HWY_ATTR { return hn::IfThenZeroElse(hn::Abs(x) < all(1e-30F), x); };
  for (int64_t i = 0; i < s.count; i += kLanes) {
    const int64_t left = s.count - i;
    const Floats g = load(s.gradient + i, left) * all(s.gradient_factor);
    Floats mean = load(s.exp_avg + i, left);
    Floats square = load(s.exp_avg_sq + i, left);
    mean = flushed(hn::MulAdd(g - mean, all(s.new_share), mean));
    square = hn::MulAdd(hn::MulSub(g, g, square), all(s.new_square_share), square);
    store(s.exp_avg + i, mean, left);
    store(s.exp_avg_sq + i, flushed(square), left);
    const Floats move = mean / (hn::Sqrt(square) + all(s.eps));
    store(s.weights + i, hn::NegMulAdd(move, all(s.rate), load(s.weights + i, left) * all(s.kept)), left);
  }
}

void approach(float* values, const float* goal, float share, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats x = load(values + i, count - i);
    store(values + i, hn::MulAdd(load(goal + i, count - i) - x, all(share), x), count - i);
  }
}

}  // namespace

const LearningKernels* learning_table() {
  static constexpr LearningKernels kTable{sum_of_squares, adam, approach};
  return &kTable;
}

}  // namespace tensordict::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensordict::detail {

HWY_EXPORT(learning_table);
const LearningKernels* learning_kernels() { return HWY_DYNAMIC_DISPATCH(learning_table)(); }

}  // namespace tensordict::detail
#endif
