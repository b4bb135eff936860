#include <tensordict/nn/kernels/avx512.h>
#include <tensordict/nn/kernels/mark.h>
#include <tensordict/nn/kernels/operands.h>
#include <tensordict/nn/kernels/pointwise.h>

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <cstring>
#include <numbers>

namespace tensordict::detail {
namespace {

enum class Pass : std::uint8_t { Copy, Gelu, GeluBackward };

#ifdef TENSORDICT_AVX512

using avx512::all;
using avx512::Floats;
using avx512::kLanes;

// To the nearest bfloat16, ties to even.
TENSORDICT_AVX512 inline void store_rounded(at::BFloat16* to, Floats value) {
  using Words = uint32_t __attribute__((vector_size(64)));
  using Halves = uint16_t __attribute__((vector_size(32)));
  const auto bits = __builtin_bit_cast(Words, value);
  const Words nearest = (bits + 0x7FFFU + ((bits >> 16U) & 1U)) >> 16U;
  const Words is_nan = __builtin_bit_cast(Words, (bits & 0x7FFFFFFFU) > 0x7F800000U);
  const Halves halves = __builtin_convertvector((nearest & ~is_nan) | (is_nan & 0x7FC0U), Halves);
  std::memcpy(static_cast<void*>(to), &halves, sizeof halves);
}

TENSORDICT_AVX512 inline void store_rounded(float* to, Floats value) { avx512::store(to, value); }

template <Pass kPass, class Out>
TENSORDICT_AVX512 void run_range(const float* input, const float* grad, Out* output, int64_t begin, int64_t end) {
  for (int64_t i = begin; i < end; i += kLanes) {
    Floats x = avx512::load(input + i);
    if constexpr (kPass != Pass::Copy) {
      // The normal distribution's tail by Abramowitz and Stegun 7.1.26, as in ATen: within 1e-7.
      constexpr float kInvSqrt2 = 1 / std::numbers::sqrt2_v<float>;
      const Floats bell = avx512::exp_of_negative(x * x * -0.5F);
      const Floats t = 1 / avx512::fma(_mm512_abs_ps(x), all(0.3275911F * kInvSqrt2), all(1));
      Floats series = all(1.061405429F);
      for (const float term : {-1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F})
        series = avx512::fma(series, t, all(term));
      const Floats tail = series * t * bell * 0.5F;
      const Floats below = x > 0 ? 1 - tail : tail;
      if constexpr (kPass == Pass::Gelu) {
        x *= below;
      } else {
        x = avx512::load(grad + i) * avx512::fma(x, bell * (kInvSqrt2 * std::numbers::inv_sqrtpi_v<float>), below);
      }
    }
    store_rounded(output + i, x);
  }
}

// Undefined if the kernel does not apply.
template <Pass kPass>
at::Tensor run(const at::Tensor& x, const at::Tensor& grad, at::ScalarType dtype) {
  constexpr int64_t kGrainVectors = 1024;
  if (!has_avx512() || !kernel_may_read(x, at::kFloat) || x.numel() % kLanes != 0) return {};
  if (grad.defined() && (!kernel_may_read(grad, at::kFloat) || grad.sizes() != x.sizes())) return {};
  if (dtype != at::kFloat && dtype != at::kBFloat16) return {};
  const bool in_place = grad.defined() && dtype == at::kFloat;
  if (in_place) grad.unsafeGetTensorImpl()->bump_version();
  at::Tensor output = in_place ? grad : at::empty(x.sizes(), dtype);
  const auto fill = [&](auto* to) {
    const auto* from = x.const_data_ptr<float>();
    const float* grads = grad.defined() ? grad.const_data_ptr<float>() : nullptr;
    at::parallel_for(0, x.numel() / kLanes, kGrainVectors, [&](int64_t begin, int64_t end) {
      run_range<kPass>(from, grads, to, begin * kLanes, end * kLanes);
    });
  };
  if (dtype == at::kFloat) {
    fill(output.data_ptr<float>());
  } else {
    fill(output.data_ptr<at::BFloat16>());
  }
  return output;
}

#else

template <Pass>
at::Tensor run(const at::Tensor&, const at::Tensor&, at::ScalarType) {
  return {};
}

#endif

}  // namespace

at::Tensor rounded(const at::Tensor& x, at::ScalarType dtype) {
  if (x.scalar_type() == dtype) return x;
  const KernelMark mark("tensordict::round");
  const at::Tensor output = run<Pass::Copy>(x, {}, dtype);
  return output.defined() ? output : x.to(dtype);
}

at::Tensor rounded_gelu(const at::Tensor& x, at::ScalarType dtype) {
  const KernelMark mark("tensordict::gelu");
  const at::Tensor output = run<Pass::Gelu>(x, {}, dtype);
  return output.defined() ? output : at::gelu(x).to(dtype);
}

at::Tensor rounded_gelu_backward(const at::Tensor& grad, const at::Tensor& x, at::ScalarType dtype) {
  const KernelMark mark("tensordict::gelu_backward");
  const at::Tensor output = run<Pass::GeluBackward>(x, grad, dtype);
  return output.defined() ? output : at::gelu_backward(grad, x).to(dtype);
}

}  // namespace tensordict::detail
