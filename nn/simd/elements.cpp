#include <tensordict/nn/simd/elements.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <type_traits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tensordict/nn/simd/elements.cpp"
#include <hwy/foreach_target.h>
// This must follow it.
#include <tensordict/nn/simd/math-inl.h>

HWY_BEFORE_NAMESPACE();
namespace tensordict::detail::HWY_NAMESPACE {
namespace {

struct Operands {
  const ElementRows& how;
  float* out;
  const float* x;
  const float* y;
  const float* z;
  int64_t rows;
};

// Bit i of `kRepeats` says that input i repeats a number.
template <int kInputs, int kRepeats, class Of>
HWY_NOINLINE void sweep_rows(const Operands& given, Of of) {
  const int64_t width = given.how.width, whole = width / kLanes * kLanes;
  const int64_t out_row = given.how.out_row, x_row = given.how.x.row, y_row = given.how.y.row, z_row = given.how.z.row;
  float* out = given.out;
  const float *x = given.x, *y = given.y, *z = given.z;
  for (int64_t rows = given.rows; rows > 0; --rows, out += out_row, x += x_row, y += y_row, z += z_row) {
    const Floats one_x = all((kRepeats & 1) != 0 ? *x : 0), one_y = all((kRepeats & 2) != 0 ? *y : 0);
    const Floats one_z = all((kRepeats & 4) != 0 ? *z : 0);
    const auto at = [&](auto read) HWY_ATTR {
      const Floats first = (kRepeats & 1) != 0 ? one_x : read(x);
      if constexpr (kInputs == 1) {
        return of(first);
      } else if constexpr (kInputs == 2) {
        return of(first, (kRepeats & 2) != 0 ? one_y : read(y));
      } else {
        return of(first, (kRepeats & 2) != 0 ? one_y : read(y), (kRepeats & 4) != 0 ? one_z : read(z));
      }
    };
#pragma GCC unroll 2
    for (int64_t i = 0; i < whole; i += kLanes)
      store(out + i, at([i](const float* from) HWY_ATTR { return load(from + i); }));
    if (whole == width) continue;
    const auto rest = [=](const float* from) HWY_ATTR { return hn::LoadN(kFloats, from + whole, width - whole); };
    hn::StoreN(at(rest), kFloats, out + whole, width - whole);
  }
}

template <int kInputs, int kRepeats = 0, class Of>
HWY_INLINE void sweep(const Operands& given, Of of) {
  const int repeats = (given.how.x.repeats ? 1 : 0) | (given.how.y.repeats ? 2 : 0) | (given.how.z.repeats ? 4 : 0);
  if (repeats == kRepeats) return sweep_rows<kInputs, kRepeats>(given, of);
  if constexpr (kRepeats + 1 < 1 << kInputs) sweep<kInputs, kRepeats + 1>(given, of);
}

HWY_INLINE Floats truth(hn::Mask<decltype(kFloats)> holds) { return hn::IfThenElseZero(holds, all(1)); }

HWY_INLINE Floats log1p(Floats x) {
  // The quotient makes up for what the sum rounded away.
  const Floats sum = x + all(1);
  const auto is_plain = hn::Or(sum == all(1), x == all(kInfinity));
  return hn::IfThenElse(is_plain, x, log(sum) * (x / (sum - all(1))));
}

template <bool IsSine>
HWY_INLINE Floats wave(Floats x) {
  // Highway's are accurate up to 39,000.
  if (hn::AllTrue(kFloats, hn::Abs(x) <= all(39'000))) return IsSine ? hn::Sin(kFloats, x) : hn::Cos(kFloats, x);
  std::array<float, hn::MaxLanes(kFloats)> lanes{};
  hn::StoreU(x, kFloats, lanes.data());
  for (float& lane : lanes) lane = IsSine ? std::sin(lane) : std::cos(lane);
  return hn::LoadU(kFloats, lanes.data());
}

HWY_INLINE Floats gelu_tanh_slope(Floats x) {
  constexpr float kScale = 2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
  const Floats gate = sigmoid(x * polynomial(x * x, 0.044715F * kScale, kScale));
  return hn::MulAdd(x * gate * (all(1) - gate), polynomial(x * x, 3 * 0.044715F * kScale, kScale), gate);
}

// The formulas are spelt as one line each.
#define TENSORDICT_OF_X(name, value) \
  case Formula::name:                \
    return sweep<1>(given, [=](Floats x) HWY_ATTR { return value; })
#define TENSORDICT_OF_XY(name, value) \
  case Formula::name:                 \
    return sweep<2>(given, [=](Floats x, Floats y) HWY_ATTR { return value; })
#define TENSORDICT_OF_XYZ(name, value) \
  case Formula::name:                  \
    return sweep<3>(given, [=](Floats x, Floats y, Floats z) HWY_ATTR { return value; })

void apply(const ElementRows& how, float* out, const float* first, const float* second, const float* third,
           int64_t rows) {
  const Operands given{how, out, first, second, third, rows};
  const auto a = static_cast<float>(how.a);
  switch (how.formula) {
    TENSORDICT_OF_X(Copy, x);
    TENSORDICT_OF_X(Relu, relu(x));
    TENSORDICT_OF_X(LeakyRelu, hn::IfThenElse(x > all(0), x, x * all(a)));
    TENSORDICT_OF_X(Elu, hn::IfThenElse(x > all(0), x, expm1_of_negative(x) * all(a)));
    TENSORDICT_OF_X(Gelu, gelu(x));
    TENSORDICT_OF_X(GeluTanh, gelu_tanh(x));
    TENSORDICT_OF_X(Silu, x * sigmoid(x));
    TENSORDICT_OF_X(Tanh, tanh(x));
    TENSORDICT_OF_X(Sigmoid, sigmoid(x));
    TENSORDICT_OF_X(Softplus, softplus(x));
    TENSORDICT_OF_X(Exp, exp(x));
    TENSORDICT_OF_X(Log, log(x));
    TENSORDICT_OF_X(Log1p, log1p(x));
    TENSORDICT_OF_X(Sin, wave<true>(x));
    TENSORDICT_OF_X(Cos, wave<false>(x));
    TENSORDICT_OF_X(Sqrt, hn::Sqrt(x));
    TENSORDICT_OF_X(Abs, hn::Abs(x));
    TENSORDICT_OF_X(Sign, truth(x > all(0)) - truth(x < all(0)));
    TENSORDICT_OF_X(Floor, hn::Floor(x));
    TENSORDICT_OF_X(Round, hn::Round(x));
    TENSORDICT_OF_XY(Add, hn::MulAdd(y, all(a), x));
    TENSORDICT_OF_XY(Multiply, x * y);
    TENSORDICT_OF_XY(Divide, x / y);
    TENSORDICT_OF_XY(Minimum, minimum(x, y));
    TENSORDICT_OF_XY(Maximum, maximum(x, y));
    TENSORDICT_OF_XY(Less, truth(x < y));
    TENSORDICT_OF_XY(LessOrEqual, truth(x <= y));
    TENSORDICT_OF_XY(Equal, truth(x == y));
    TENSORDICT_OF_XY(Unequal, truth(hn::Not(x == y)));
    TENSORDICT_OF_XY(ThresholdBack, hn::IfThenZeroElse(y <= all(a), x));
    TENSORDICT_OF_XY(TanhBack, x * hn::NegMulAdd(y, y, all(1)));
    TENSORDICT_OF_XY(SigmoidBack, x * (all(1) - y) * y);
    TENSORDICT_OF_XY(GeluBack, x * gelu_slope(y));
    TENSORDICT_OF_XY(GeluTanhBack, x * gelu_tanh_slope(y));
    TENSORDICT_OF_XY(SiluBack, x * sigmoid(y) * hn::MulAdd(y, all(1) - sigmoid(y), all(1)));
    TENSORDICT_OF_XY(SoftplusBack, x * sigmoid(y));
    TENSORDICT_OF_XYZ(Choose, hn::IfThenElse(x == all(0), z, y));
    TENSORDICT_OF_XYZ(Clamp, minimum(maximum(x, y), z));
    TENSORDICT_OF_XYZ(MultiplyAdd, hn::MulAdd(x, y, z));
  }
}

#undef TENSORDICT_OF_X
#undef TENSORDICT_OF_XY
#undef TENSORDICT_OF_XYZ

template <Reduction kKind>
struct Joining {
  static constexpr float kNothing = kKind == Reduction::Sum ? 0 : kKind == Reduction::Largest ? -kInfinity : kInfinity;
  // Sums are taken in parts of so many terms a lane, which keeps their error small.
  static constexpr int64_t kPart = 256;

  static HWY_INLINE Floats join(Floats a, Floats b) {
    return kKind == Reduction::Sum ? a + b : kKind == Reduction::Largest ? maximum(a, b) : minimum(a, b);
  }
  static HWY_INLINE float join(float a, float b) {
    if (kKind == Reduction::Sum) return a + b;
    return (kKind == Reduction::Largest ? a > b : a < b) || std::isnan(a) ? a : b;
  }

  // Of `count` vectors that lie `step` apart and have `left` lanes.
  static HWY_INLINE Floats down(const float* in, int64_t step, int64_t count, int64_t left) {
    Floats total = all(kNothing);
    for (int64_t i = 0; i < count;) {
      Floats a = all(kNothing), b = a, c = a, d = a;
      const int64_t end = std::min(i + kPart, count);
      for (; i + 4 <= end; i += 4, in += 4 * step) {
        a = join(a, load(in, left));
        b = join(b, load(in + step, left));
        c = join(c, load(in + 2 * step, left));
        d = join(d, load(in + 3 * step, left));
      }
      for (; i < end; ++i, in += step) a = join(a, load(in, left));
      total = join(total, join(join(a, b), join(c, d)));
    }
    return total;
  }

  static HWY_INLINE float along(const float* in, int64_t count) {
    const int64_t whole = count / kLanes * kLanes;
    Floats lanes = down(in, kLanes, count / kLanes, kLanes);
    if (whole < count) lanes = join(lanes, first_lanes(load(in + whole, count - whole), count - whole, all(kNothing)));
    if (kKind == Reduction::Sum) return hn::ReduceSum(kFloats, lanes);
    if (!hn::AllFalse(kFloats, hn::IsNaN(lanes))) return NAN;
    return kKind == Reduction::Largest ? hn::ReduceMax(kFloats, lanes) : hn::ReduceMin(kFloats, lanes);
  }

  static void reduce(const Reducing& how, const float* in, float* out, int64_t blocks) {
    const int64_t count = how.count, width = how.width;
    const auto scale = static_cast<float>(how.scale);
    if (kKind == Reduction::Sum && width == 1 && count > 2 && count <= kPart && blocks >= kLanes / 2) {
      for (int64_t first = 0; first < blocks; first += kLanes, in += kLanes * count) {
        const auto value = [=](int64_t row, int64_t i, int64_t left)
                               HWY_ATTR { return load(in + row * count + i, left); };
        store(out + first, sum_rows(blocks - first, count, value) * all(scale), blocks - first);
      }
      return;
    }
    for (int64_t block = 0; block < blocks; ++block, in += count * width, out += width) {
      if (width == 1 && count <= 4) {
        float total = in[0];
        for (int64_t i = 1; i < count; ++i) total = join(total, in[i]);
        *out = total * scale;
      } else if (width == 1) {
        *out = along(in, count) * scale;
      } else {
        // A part's rows stay in the cache while its columns are passed.
        for (int64_t row = 0; row < count; row += kPart) {
          const Floats factor = all(row + kPart >= count ? scale : 1);
          for (int64_t i = 0; i < width; i += kLanes) {
            const Floats part = down(in + row * width + i, width, std::min(kPart, count - row), width - i);
            store(out + i, (row == 0 ? part : join(part, load(out + i, width - i))) * factor, width - i);
          }
        }
      }
    }
  }
};

void reduce(const Reducing& how, const float* in, float* out, int64_t blocks) {
  if (how.kind == Reduction::Sum) return Joining<Reduction::Sum>::reduce(how, in, out, blocks);
  if (how.kind == Reduction::Largest) return Joining<Reduction::Largest>::reduce(how, in, out, blocks);
  Joining<Reduction::Smallest>::reduce(how, in, out, blocks);
}

void transpose(const float* from, int64_t from_row, float* to, int64_t to_row, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; row += kLanes) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      transpose_part(from + row * from_row + column, from_row, to + column * to_row + row, to_row,
                     std::min(kLanes, rows - row), std::min(kLanes, columns - column));
    }
  }
}

void widen(const std::uint8_t* HWY_RESTRICT from, float* HWY_RESTRICT to, int64_t count) {
  for (int64_t i = 0; i < count; ++i) to[i] = from[i];
}

void narrow(const float* HWY_RESTRICT from, std::uint8_t* HWY_RESTRICT to, int64_t count) {
  for (int64_t i = 0; i < count; ++i) to[i] = from[i] != 0 ? 1 : 0;
}

const ElementKernels* element_table() {
  static constexpr ElementKernels kTable{apply, reduce, transpose, widen, narrow};
  return &kTable;
}

}  // namespace
}  // namespace tensordict::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensordict::detail {

HWY_EXPORT(element_table);
const ElementKernels* element_kernels() { return HWY_DYNAMIC_DISPATCH(element_table)(); }

}  // namespace tensordict::detail
#endif
