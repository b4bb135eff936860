// Functions of a vector, to about float32's precision. NaN gives NaN, and infinities what ATen gives.

#if defined(TENSORDICT_SIMD_MATH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TENSORDICT_SIMD_MATH_INL_H
#undef TENSORDICT_SIMD_MATH_INL_H
#else
#define TENSORDICT_SIMD_MATH_INL_H
#endif

#include <tensordict/nn/simd/vector-inl.h>

#include <hwy/contrib/math/math-inl.h>

#include <limits>
#include <numbers>

HWY_BEFORE_NAMESPACE();
namespace tensordict::detail::HWY_NAMESPACE {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

// What hn::Min and hn::Max make of NaN depends on the processor.
HWY_INLINE Floats minimum(Floats a, Floats b) { return hn::IfThenElse(hn::Or(a < b, hn::IsNaN(a)), a, b); }
HWY_INLINE Floats maximum(Floats a, Floats b) { return hn::IfThenElse(hn::Or(a > b, hn::IsNaN(a)), a, b); }
HWY_INLINE Floats at_most(Floats x, float limit) { return hn::IfThenElse(x > all(limit), all(limit), x); }
HWY_INLINE Floats at_least(Floats x, float limit) { return hn::IfThenElse(x < all(limit), all(limit), x); }
HWY_INLINE Floats relu(Floats x) { return hn::IfThenZeroElse(x < all(0), x); }

/// The terms go from the highest power to the constant.
template <class... Terms>
HWY_INLINE Floats polynomial(Floats x, float highest, Terms... terms) {
  Floats sum = all(highest);
  ((sum = hn::MulAdd(sum, x, all(terms))), ...);
  return sum;
}

/// e^x = 2^twos * (1 + rest * series)
struct Exponential {
  Floats twos;
  Floats power;  ///< 2^twos, for x from -87 to 88
  Floats rest;
  Floats series;
};

HWY_INLINE Exponential exponential(Floats x) {
  // Adding this rounds to a whole number, and leaves that number, as a float's exponent, in the lowest bits.
  const Floats shift = all(0x1.8p23F + 127);
  const Floats shifted = hn::MulAdd(x, all(std::numbers::log2e_v<float>), shift);
  const Floats twos = shifted - shift;
  const auto bits = hn::BitCast(hn::RebindToUnsigned<decltype(kFloats)>(), shifted);
  // ln 2 in two parts, the first of which multiplies exactly.
  const Floats rest = hn::MulAdd(twos, all(2.12194440e-4F), hn::MulAdd(twos, all(-0.693359375F), x));
  return {twos, hn::BitCast(kFloats, hn::ShiftLeft<23>(bits)), rest,
          polynomial(rest, 1.F / 5040, 1.F / 720, 1.F / 120, 1.F / 24, 1.F / 6, 1.F / 2, 1.F)};
}

/// Quicker than `exp`, for x <= 0. Exactly 0 below -80.
HWY_INLINE Floats exp_of_negative(Floats x) {
  const Exponential e = exponential(x);
  return hn::IfThenZeroElse(x < all(-80), hn::MulAdd(e.series, e.rest, all(1)) * e.power);
}

HWY_INLINE Floats exp(Floats x) {
  const auto vanishes = x < all(-104);  // set aside, as an underflow takes some processors a hundred cycles
  const Exponential e = exponential(hn::IfThenZeroElse(vanishes, at_most(x, 89)));
  return hn::IfThenZeroElse(vanishes, hn::MulByFloorPow2(hn::MulAdd(e.series, e.rest, all(1)), e.twos));
}

/// e^x - 1, for x <= 0.
HWY_INLINE Floats expm1_of_negative(Floats x) {
  const Exponential e = exponential(at_least(x, -20));
  return hn::MulAdd(e.series * e.rest, e.power, e.power - all(1));
}

HWY_INLINE Floats log(Floats x) {
  const Floats special = hn::IfThenElse(x == all(0), all(-kInfinity), hn::IfThenElse(x < all(0), hn::NaN(kFloats), x));
  return hn::IfThenElse(hn::And(x > all(0), x < all(kInfinity)), hn::Log(kFloats, x), special);
}

HWY_INLINE Floats tanh(Floats x) {
  const Floats less_one = expm1_of_negative(hn::Abs(x) * all(-2));
  return hn::CopySign(less_one / (less_one + all(2)), x);
}

HWY_INLINE Floats sigmoid(Floats x) { return all(1) / (all(1) + exp(hn::Neg(x))); }
HWY_INLINE Floats softplus(Floats x) { return relu(x) + hn::Log1p(kFloats, exp(hn::Neg(hn::Abs(x)))); }

/// The standard normal distribution at a point.
struct Gaussian {
  Floats below;  ///< within 1e-7
  Floats density;
};

HWY_INLINE Gaussian gaussian(Floats x) {
  // The tail by Abramowitz and Stegun 7.1.26, as in ATen.
  constexpr float kInvSqrt2 = 1 / std::numbers::sqrt2_v<float>;
  const Floats bell = exp_of_negative(x * x * all(-0.5F));
  const Floats t = all(1) / hn::MulAdd(hn::Abs(x), all(0.3275911F * kInvSqrt2), all(1));
  const Floats tail =
      polynomial(t, 1.061405429F / 2, -1.453152027F / 2, 1.421413741F / 2, -0.284496736F / 2, 0.254829592F / 2) * t *
      bell;
  return {hn::IfThenElse(x > all(0), all(1) - tail, tail), bell * all(kInvSqrt2 * std::numbers::inv_sqrtpi_v<float>)};
}

HWY_INLINE Floats gelu(Floats x) { return x * gaussian(x).below; }
HWY_INLINE Floats gelu_slope(Floats x) {
  const Gaussian at = gaussian(x);
  return hn::MulAdd(x, at.density, at.below);
}

HWY_INLINE Floats gelu_tanh(Floats x) {
  // (1 + tanh(u)) / 2 is sigmoid(2 u).
  constexpr float kScale = 2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
  return x * sigmoid(x * polynomial(x * x, 0.044715F * kScale, kScale));
}

}  // namespace tensordict::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
