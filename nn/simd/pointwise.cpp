#include <tensordict/nn/simd/pointwise.h>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tensordict/nn/simd/pointwise.cpp"
#include <hwy/foreach_target.h>
// This must follow it.
#include <tensordict/nn/simd/math-inl.h>

HWY_BEFORE_NAMESPACE();
namespace tensordict::detail::HWY_NAMESPACE {
namespace {

HWY_INLINE void store_rounded(float* to, Floats value, int64_t left) { store(to, value, left); }

HWY_INLINE void store_rounded(std::uint16_t* to, Floats value, int64_t left) {
  const hn::Rebind<std::uint16_t, decltype(kFloats)> halves;
  const auto bits = hn::BitCast(halves, hn::DemoteTo(hn::Rebind<hwy::bfloat16_t, decltype(kFloats)>(), value));
  if (left >= kLanes) {
    hn::StoreU(bits, halves, to);
  } else {
    hn::StoreN(bits, halves, to, left);
  }
}

template <Pass kPass, class Out>
HWY_INLINE void run_vector(const float* x, const float* grad, Out* out, int64_t i, int64_t left) {
  Floats value = load(x + i, left);
  if constexpr (kPass == Pass::Gelu) value = gelu(value);
  if constexpr (kPass == Pass::GeluBackward) value = load(grad + i, left) * gelu_slope(value);
  if constexpr (kPass == Pass::SquaredRelu) value = relu(value) * relu(value);
  if constexpr (kPass == Pass::SquaredReluBackward)
    value = hn::IfThenZeroElse(value <= all(0), load(grad + i, left) * (value + value));
  store_rounded(out + i, value, left);
}

template <Pass kPass, class Out>
void run_pass(const float* x, const float* grad, Out* out, int64_t count) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) run_vector<kPass>(x, grad, out, i, kLanes);
  if (i < count) run_vector<kPass>(x, grad, out, i, count - i);
}

template <class Out>
void run(Pass pass, const float* x, const float* grad, Out* out, int64_t count) {
  switch (pass) {
    case Pass::Copy:
      return run_pass<Pass::Copy>(x, grad, out, count);
    case Pass::Gelu:
      return run_pass<Pass::Gelu>(x, grad, out, count);
    case Pass::GeluBackward:
      return run_pass<Pass::GeluBackward>(x, grad, out, count);
    case Pass::SquaredRelu:
      return run_pass<Pass::SquaredRelu>(x, grad, out, count);
    case Pass::SquaredReluBackward:
      return run_pass<Pass::SquaredReluBackward>(x, grad, out, count);
  }
}

void with_slope(Pass pass, float* x, float* out, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats value = load(x + i, count - i);
    if (pass == Pass::Gelu) {
      const Gaussian at = gaussian(value);
      store(out + i, value * at.below, count - i);
      store(x + i, hn::MulAdd(value, at.density, at.below), count - i);
    } else {
      const Floats positive = relu(value);
      store(out + i, positive * positive, count - i);
      store(x + i, positive + positive, count - i);
    }
  }
}

const PointwiseKernels* pointwise_table() {
  static constexpr PointwiseKernels kTable{run<float>, run<std::uint16_t>, with_slope};
  return &kTable;
}

}  // namespace
}  // namespace tensordict::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensordict::detail {

HWY_EXPORT(pointwise_table);
const PointwiseKernels* pointwise_kernels() { return HWY_DYNAMIC_DISPATCH(pointwise_table)(); }

}  // namespace tensordict::detail
#endif
