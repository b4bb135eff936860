// A compiler vectorises no call of libm and no branch around arithmetic, unless it is given -ffast-math. So the common
// activations are polynomials, the same as in simd/math-inl.h, and every choice is made on the bits.

#include <tensordict/nn/c/formulas.h>

#include <c10/util/Exception.h>

#include <array>
#include <ranges>

namespace tensordict::detail::c {
namespace {

struct Helper {
  std::string_view call;
  std::string_view definition;
};

// Each calls only those before it.
constexpr std::array kHelpers{
    Helper{"bits_of(", R"(INLINE uint32_t bits_of(float x) {
  union { float number; uint32_t bits; } both;
  both.number = x;
  return both.bits;
})"},
    Helper{"from_bits(", R"(INLINE float from_bits(uint32_t bits) {
  union { float number; uint32_t bits; } both;
  both.bits = bits;
  return both.number;
})"},
    Helper{"pick(", R"(/* A choice without a branch. */
INLINE float pick(int first, float x, float y) {
  const uint32_t mask = (uint32_t)0 - (uint32_t)first;
  return from_bits((bits_of(x) & mask) | (bits_of(y) & ~mask));
})"},
    Helper{"lesser(", "INLINE float lesser(float x, float y) { return pick((x < y) | (x != x), x, y); }"},
    Helper{"greater(", "INLINE float greater(float x, float y) { return pick((x > y) | (x != x), x, y); }"},
    Helper{"relu_of(", "INLINE float relu_of(float x) { return pick(x < 0.0f, 0.0f, x); }"},
    Helper{"twos_in(", R"(/* The whole number that is nearest to x / ln 2, plus 256. */
INLINE int32_t twos_in(float x) { return (int32_t)(bits_of(x * 1.44269504f + 12583168.0f) & 511u); })"},
    Helper{"power_of_two(", "INLINE float power_of_two(int32_t n) { return from_bits((uint32_t)(n + 127) << 23); }"},
    Helper{"rest_of(", R"(/* e^x / 2^n - 1, where 2^n is near to e^x. */
INLINE float rest_of(float x, int32_t n) {
  const float r = (x - (float)n * 0.693359375f) + (float)n * 2.12194440e-4f, square = r * r;
  const float high = (1.0f / 24 + r * (1.0f / 120)) + square * (1.0f / 720 + r * (1.0f / 5040));
  return r + square * ((0.5f + r * (1.0f / 6)) + square * high);
})"},
    Helper{"exp_of(", R"(INLINE float exp_of(float x) {
  const int vanishes = x < -104.0f;
  const float held = pick(vanishes, 0.0f, pick(x > 89.0f, 89.0f, x));
  const int32_t n = twos_in(held) - 256, half = (n + 256) / 2 - 128;
  return pick(vanishes, 0.0f, (rest_of(held, n) + 1.0f) * power_of_two(half) * power_of_two(n - half));
})"},
    Helper{"expm1_of_negative(", R"(INLINE float expm1_of_negative(float x) {
  const float held = pick(x < -20.0f, -20.0f, x);
  const int32_t n = twos_in(held) - 256;
  return rest_of(held, n) * power_of_two(n) + (power_of_two(n) - 1.0f);
})"},
    Helper{"tanh_of(", R"(INLINE float tanh_of(float x) {
  const float less_one = expm1_of_negative(-2.0f * fabsf(x));
  return copysignf(less_one / (less_one + 2.0f), x);
})"},
    Helper{"sigmoid_of(", "INLINE float sigmoid_of(float x) { return 1.0f / (1.0f + exp_of(-x)); }"},
    Helper{"normal_below(", R"(/* The standard normal distribution, by Abramowitz and Stegun 7.1.26. */
INLINE float normal_below(float x) {
  const float t = 1.0f / (1.0f + 0.231641888f * fabsf(x));
  const float sum = 0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f)));
  const float tail = 0.5f * sum * t * exp_of(-0.5f * x * x);
  return pick(x > 0.0f, 1.0f - tail, tail);
})"},
    Helper{"gelu_gate(",
           "INLINE float gelu_gate(float x) { return sigmoid_of(x * (1.59576912f + 0.0713548163f * x * x)); }"},
    Helper{"integer_of(", R"(/* C leaves the cast of any other number undefined. */
INLINE int64_t integer_of(double x) { return x >= -0x1p63 && x < 0x1p63 ? (int64_t)x : INT64_MIN; })"}};

/// The formulas that every dtype has. The results of comparisons are converted as they are stored.
const char* plain_expression(Formula formula, bool is_integer) {
  switch (formula) {
    using enum Formula;
    case Copy:
      return "x";
    case Less:
      return "x < y";
    case LessOrEqual:
      return "x <= y";
    case Equal:
      return "x == y";
    case Unequal:
      return "x != y";
    case Choose:
      return "x != 0 ? y : z";
    case Sqrt:
      return "sqrt(x)";
    case Divide:
      return "x / y";
    // Integers wrap round.
    case Abs:
      return is_integer ? "x < 0 ? (int64_t)(0 - (uint64_t)x) : x" : "fabs(x)";
    case Add:
      return is_integer ? "(int64_t)((uint64_t)x + (uint64_t)a * (uint64_t)y)" : "x + a * y";
    case Multiply:
      return is_integer ? "(int64_t)((uint64_t)x * (uint64_t)y)" : "x * y";
    case MultiplyAdd:
      return is_integer ? "(int64_t)((uint64_t)x * (uint64_t)y + (uint64_t)z)" : "x * y + z";
    case Minimum:
      return is_integer ? "x < y ? x : y" : "x < y || x != x ? x : y";
    case Maximum:
      return is_integer ? "x > y ? x : y" : "x > y || x != x ? x : y";
    case Clamp:
      return is_integer ? "x > z || y > z ? z : x < y ? y : x"
                        : "x != x || y != y || z != z ? x + y + z : x > z || y > z ? z : x < y ? y : x";
    default:
      TORCH_INTERNAL_ASSERT(false, "only float32 has this formula");
  }
}

const char* float_expression(Formula formula) {
  switch (formula) {
    using enum Formula;
    case Relu:
      return "relu_of(x)";
    case LeakyRelu:
      return "pick(x > 0.0f, x, a * x)";
    case Elu:
      return "pick(x > 0.0f, x, a * expm1_of_negative(-fabsf(x)))";
    case Gelu:
      return "x * normal_below(x)";
    case GeluTanh:
      return "x * gelu_gate(x)";
    case Silu:
      return "x * sigmoid_of(x)";
    case Tanh:
      return "tanh_of(x)";
    case Sigmoid:
      return "sigmoid_of(x)";
    case Softplus:
      return "relu_of(x) + log1pf(exp_of(-fabsf(x)))";
    case Exp:
      return "exp_of(x)";
    case Log:
      return "logf(x)";
    case Log1p:
      return "log1pf(x)";
    case Sin:
      return "sinf(x)";
    case Cos:
      return "cosf(x)";
    case Sqrt:
      return "sqrtf(x)";
    case Abs:
      return "fabsf(x)";
    case Sign:
      return "(float)((x > 0.0f) - (x < 0.0f))";
    case Floor:
      return "floorf(x)";
    case Round:
      return "rintf(x)";
    case Minimum:
      return "lesser(x, y)";
    case Maximum:
      return "greater(x, y)";
    case Choose:
      return "pick(x != 0.0f, y, z)";
    case Clamp:
      return "lesser(greater(x, y), z)";
    case ThresholdBack:
      return "pick(y <= a, 0.0f, x)";
    case TanhBack:
      return "x * (1.0f - y * y)";
    case SigmoidBack:
      return "x * (1.0f - y) * y";
    case GeluBack:
      return "x * (normal_below(y) + 0.39894228f * y * exp_of(-0.5f * y * y))";
    case GeluTanhBack:
      return "x * gelu_gate(y) * (1.0f + y * (1.0f - gelu_gate(y)) * (1.59576912f + 0.214064449f * y * y))";
    case SiluBack:
      return "x * sigmoid_of(y) * (1.0f + y * (1.0f - sigmoid_of(y)))";
    case SoftplusBack:
      return "x * sigmoid_of(y)";
    default:
      return plain_expression(formula, /*is_integer=*/false);
  }
}

}  // namespace

std::string expression(Formula formula, at::ScalarType dtype) {
  return dtype == at::kFloat ? float_expression(formula) : plain_expression(formula, dtype == at::kLong);
}

std::string helpers_of(std::string_view code) {
  std::string text;
  for (const auto& [call, definition] : std::views::reverse(kHelpers)) {
    if (code.find(call) == std::string_view::npos && text.find(call) == std::string::npos) continue;
    text.insert(0, std::string(definition) + "\n\n");
  }
  return text;
}

}  // namespace tensordict::detail::c
