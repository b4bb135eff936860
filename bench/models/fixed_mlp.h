#pragma once

// The floor of an MLP's time for one row: AVX-512, ReLU, shapes that the compiler knows, and no checks.

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <span>

#ifdef __x86_64__
#define TENSORDICT_BENCH_WIDE __attribute__((target("avx512f"), noinline))
#else
#define TENSORDICT_BENCH_WIDE
#endif

namespace tensordict::bench {

inline bool has_fixed_mlp() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512f");
#else
  return false;
#endif
}

template <int kIn, int... kWidths>
struct FixedMlp {
  explicit FixedMlp(std::span<const at::Tensor> /*weights*/) {}
};

template <int kIn, int kOut, int... kRest>
class FixedMlp<kIn, kOut, kRest...> {
 public:
  /// Each layer's matrix, then its bias.
  explicit FixedMlp(std::span<const at::Tensor> weights) : rest_(weights.subspan(2)) {
    const at::Tensor panels = weights[0].detach().view({-1, kVectors * kLanes, kIn}).transpose(1, 2).contiguous();
    std::memcpy(matrix_.data(), panels.const_data_ptr(), sizeof matrix_);
    std::memcpy(bias_.data(), weights[1].const_data_ptr(), sizeof bias_);
  }

  TENSORDICT_BENCH_WIDE void run(const float* in, float* out) const {
    alignas(64) std::array<float, kOut> hidden;
    const float* factors = matrix_.data();
    for (int column = 0; column < kOut; column += kVectors * kLanes) {
      Floats sums[kStrands][kVectors]{};  // NOLINT(*-avoid-c-arrays): a template would drop the type's attribute
      for (int k = 0; k < kIn; k += kStrands) {
#pragma GCC unroll 8
        for (int i = 0; i < kStrands * kVectors; ++i, factors += kLanes) {
          sums[i / kVectors][i % kVectors] += in[k + i / kVectors] * *reinterpret_cast<const Floats*>(factors);
        }
      }
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        Floats sum = *reinterpret_cast<const Floats*>(&bias_[column + v * kLanes]);
#pragma GCC unroll 8
        for (const auto& strand : sums) sum += strand[v];
        if constexpr (sizeof...(kRest) > 0) sum = sum > 0 ? sum : 0;
        std::memcpy((sizeof...(kRest) > 0 ? hidden.data() : out) + column + v * kLanes, &sum, sizeof sum);
      }
    }
    if constexpr (sizeof...(kRest) > 0) rest_.run(hidden.data(), out);
  }

 private:
  using Floats = float __attribute__((vector_size(64), may_alias));
  static constexpr int kLanes = 16;
  // Eight sums keep the multipliers busy.
  static constexpr int kVectors = std::min(kOut / kLanes, 8);
  static constexpr int kStrands = std::min(8 / kVectors, kIn);

  alignas(64) std::array<float, std::size_t{kIn} * kOut> matrix_{};
  alignas(64) std::array<float, kOut> bias_{};
  FixedMlp<kOut, kRest...> rest_;
};

}  // namespace tensordict::bench
