#pragma once

// What the AVX-512 kernels share. Only functions marked TENSORDICT_AVX512 use those instructions, and they run only
// if `has_avx512()`, so one binary serves every x86 CPU.

#if defined(__x86_64__) && defined(__GNUC__)
#define TENSORDICT_AVX512 [[gnu::target("avx512f")]]

#include <immintrin.h>

#include <cstdint>
#include <initializer_list>

namespace tensordict::detail {

inline bool has_avx512() { return __builtin_cpu_supports("avx512f"); }

namespace avx512 {

/// Sixteen floats, with the arithmetic operators of GCC and Clang.
using Floats = float __attribute__((vector_size(64)));
constexpr int64_t kLanes = 16;

TENSORDICT_AVX512 inline Floats all(float value) { return _mm512_set1_ps(value); }
TENSORDICT_AVX512 inline Floats load(const float* from) { return _mm512_loadu_ps(from); }
TENSORDICT_AVX512 inline void store(float* to, Floats value) { _mm512_storeu_ps(to, value); }
/// a * b + c
TENSORDICT_AVX512 inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

/// e^x for x <= 0, to float32's precision. Exactly 0 below -80, and NaN for NaN.
TENSORDICT_AVX512 inline Floats exp_of_negative(Floats x) {
  const Floats twos = _mm512_roundscale_ps(x * 1.442695041F, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  // ln 2 in two parts, the first of which multiplies exactly.
  const Floats rest = fma(twos, all(2.12194440e-4F), fma(twos, all(-0.693359375F), x));
  Floats series = all(1.F / 5040);
  for (const float term : {1.F / 720, 1.F / 120, 1.F / 24, 1.F / 6, 1.F / 2, 1.F, 1.F})
    series = fma(series, rest, all(term));
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, all(-80), _CMP_NLT_UQ), series, twos);
}

}  // namespace avx512
}  // namespace tensordict::detail

#else

namespace tensordict::detail {
inline bool has_avx512() { return false; }
}  // namespace tensordict::detail

#endif
