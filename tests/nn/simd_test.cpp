// The kernels of nn/simd against ATen, in every instruction set that this processor runs.

#include <tensordict/nn/kernels/pointwise.h>
#include <tensordict/nn/simd/attention.h>
#include <tensordict/nn/simd/dense.h>
#include <tensordict/nn/simd/elements.h>
#include <tensordict/nn/simd/norm.h>
#include <tensordict/nn/simd/pointwise.h>
#include <tensordict/nn/simd/targets.h>

#include <ATen/ATen.h>

#include <sys/mman.h>
#include <unistd.h>

#include <random>
#include <set>

#include "nn/gradients.h"

namespace tensordict::detail::simd_test {
namespace {

using testing::Tensors;

constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
constexpr float kInf = std::numeric_limits<float>::infinity();
constexpr std::array kSizes{0, 1, 2, 3, 4, 5, 6, 7, 8, 13, 16, 17, 31, 48, 64, 65, 100, 300, 530};

void on_every_target(const std::function<void()>& check) {
  if (dense_kernels() == nullptr) SKIP("built without Highway");
  for_each_simd_target([&](const char* target) {
    CAPTURE(target);
    at::manual_seed(0);
    check();
  });
}

/// A copy of a tensor that ends at a page which may not be touched. The bytes before it, and between its rows, are all
/// ones: NaN to whatever reads them.
class Guarded {
 public:
  explicit Guarded(const at::Tensor& values) : Guarded(values, values.contiguous().strides().vec()) {}
  Guarded(const at::Tensor& values, const std::vector<int64_t>& strides) {
    int64_t span = 1;
    for (int64_t dim = 0; dim < values.dim(); ++dim) span += (values.size(dim) - 1) * strides[dim];
    const int64_t bytes = values.numel() == 0 ? 0 : span * values.element_size();
    const int64_t page = sysconf(_SC_PAGESIZE);
    const int64_t open = (bytes / page + 2) * page;
    auto* start =
        static_cast<char*>(mmap(nullptr, open + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    REQUIRE(mprotect(start + open, page, PROT_NONE) == 0);
    bytes_ = at::from_blob(start, {open}, [=](void*) { munmap(start, open + page); }, at::kByte).fill_(0xFF);
    data_ = start + open - bytes;
    values_ = at::from_blob(data_, values.sizes(), strides, values.options()).copy_(values.detach());
  }

  template <class T = float>
  T* data() const {
    return static_cast<T*>(data_);
  }

  /// Also checks that nothing around the values was written.
  at::Tensor values() const {
    at::Tensor values = values_.clone();
    values_.view(values_.element_size() == 2 ? at::kShort : at::kInt).fill_(-1);
    CHECK(bytes_.min().item<int>() == 0xFF);
    values_.copy_(values);
    return values;
  }

 private:
  at::Tensor bytes_;
  at::Tensor values_;
  void* data_;
};

/// NaN and infinities must be in the same places.
bool agree(const at::Tensor& got, const at::Tensor& exact, double relative, double absolute) {
  return got.sizes() == exact.sizes() &&
         at::allclose(got.to(at::kFloat), exact.to(at::kFloat), relative, absolute, /*equal_nan=*/true);
}

at::Tensor special_values() {
  return at::tensor(
      {kNaN, kInf, -kInf, 0.F, -0.F, 1e-40F, 1e-30F, -1e-30F, 1e30F, -1e30F, 88.7F, 89.F, -100.F, -200.F});
}

/// Magnitudes from 1e-7 to 100 of both signs, and the special values.
at::Tensor many_values() {
  const at::Tensor magnitudes = at::logspace(-7, 2, 3001);
  return at::cat({magnitudes, -magnitudes, special_values()});
}

/// For a formula of one number.
at::Tensor reference(Formula formula, double a, const at::Tensor& x) {
  using enum Formula;
  switch (formula) {
    case Relu:
      return x.relu();
    case LeakyRelu:
      return at::leaky_relu(x, a);
    case Elu:
      return at::elu(x, a);
    case Gelu:
      return at::gelu(x);
    case GeluTanh:
      return at::gelu(x, "tanh");
    case Silu:
      return at::silu(x);
    case Tanh:
      return x.tanh();
    case Sigmoid:
      return x.sigmoid();
    case Softplus:
      return at::softplus(x);
    case Exp:
      return x.exp();
    case Log:
      return x.log();
    case Sqrt:
      return x.sqrt();
    case Abs:
      return x.abs();
    case Log1p:
      return x.log1p();
    case Sin:
      return x.sin();
    case Cos:
      return x.cos();
    case Sign:
      return x.sign();
    case Floor:
      return x.floor();
    case Round:
      return x.round();
    default:
      return x;
  }
}

TEST_CASE("each instruction set has kernels of its own, and the best returns afterwards") {
  const DenseKernels* best = dense_kernels();
  std::multiset<const void*> tables;
  on_every_target([&] { tables.insert({dense_kernels(), attention_kernels(), norm_kernels(), pointwise_kernels()}); });
  for (const void* table : tables) CHECK(tables.count(table) == 1);
  CHECK(tables.contains(best));
  CHECK(dense_kernels() == best);
}

TEST_CASE("a product of any sizes, strides and options matches ATen's") {
  on_every_target([] {
    const DenseKernels& kernels = *dense_kernels();
    std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed)
    const auto pick = [&](const auto& choices) { return choices[random() % choices.size()]; };
    const auto coin = [&] { return random() % 2 == 0; };
    const auto strides_of = [&](int64_t rows, int64_t columns) {
      return pick(std::vector<std::vector<int64_t>>{
          {columns, 1}, {columns + 3, 1}, {1, rows}, {1, rows + 1}, {2 * columns + 1, 2}});
    };
    for (int trial = 0; trial < 800; ++trial) {
      const int64_t rows = pick(kSizes), depth = pick(kSizes), columns = pick(kSizes);
      const bool packed = coin(), biased = coin(), accumulate = coin(), special = trial % 4 == 0;
      const auto a_strides = strides_of(rows, depth);
      const auto b_strides =
          packed || coin() ? strides_of(depth, columns) : std::vector<int64_t>{columns + (coin() ? 0 : 301), 1};
      const int64_t c_row = columns + (coin() ? 0 : 1);
      const bool relu = coin();
      CAPTURE(rows, depth, columns, packed, biased, accumulate, special, a_strides, b_strides, c_row, relu);

      const at::Tensor a = at::randn({rows, depth}), b = at::randn({depth, columns}) / std::sqrt(depth + 1);
      for (const at::Tensor& factor : {a, b}) {
        if (special && factor.numel() > 0)
          factor.view(-1)[random() % factor.numel()] = pick(std::array{kNaN, kInf, -kInf});
      }
      const at::Tensor bias = at::randn({columns});
      const at::Tensor before = accumulate ? at::randn({rows, columns}) : at::full({rows, columns}, kNaN);
      at::Tensor exact = a.to(at::kDouble).mm(b.to(at::kDouble));
      if (biased) exact += bias;
      if (accumulate) exact += before;

      const Guarded left(a, a_strides), right(b, b_strides), offset(bias), c(before, {c_row, 1});
      // Whole lines of the cache, so that it also begins at one.
      const int64_t packed_size = kernels.packed_size(depth, columns);
      const Guarded panels(at::full({(packed_size + 15) / 16 * 16}, kNaN));
      if (packed) kernels.pack(right.data(), b_strides[0], b_strides[1], depth, columns, panels.data());
      CHECK(panels.values().slice(0, packed_size).isnan().all().item<bool>());
      kernels.multiply({.rows = rows,
                        .depth = depth,
                        .columns = columns,
                        .a = left.data(),
                        .a_row = a_strides[0],
                        .a_column = a_strides[1],
                        .b = packed ? panels.data() : right.data(),
                        .b_row = packed ? DenseProduct::kPacked : b_strides[0],
                        .b_column = b_strides[1],
                        .c = c.data(),
                        .c_row = c_row,
                        .bias = biased ? offset.data() : nullptr,
                        .accumulate = accumulate,
                        .relu = relu});
      REQUIRE(agree(c.values(), relu ? exact.relu() : exact, 1e-5, 1e-5));
    }
  });
}

TEST_CASE("every function of one float is within 1e-6 of the exact one, in place and at any length") {
  using enum Formula;
  on_every_target([] {
    const at::Tensor values = many_values();
    for (int kind = 0; kind <= static_cast<int>(Round); ++kind) {
      const auto formula = static_cast<Formula>(kind);
      // Only these lose their relative precision, and only near a result of 0.
      const double absolute = formula == Gelu || formula == GeluTanh ? 5e-7 : 1e-35;
      for (const int64_t count : {int64_t{0}, int64_t{1}, int64_t{7}, int64_t{16}, int64_t{19}, values.numel()}) {
        CAPTURE(kind, count);
        const at::Tensor x = values.slice(0, values.numel() - count);
        const Guarded in(x), out(x * kNaN);
        element_kernels()->apply({formula, 0.25, count}, out.data(), in.data(), nullptr, nullptr, 1);
        CHECK(agree(out.values(), reference(formula, 0.25, x.to(at::kDouble)), 1e-6, absolute));
        element_kernels()->apply({formula, 0.25, count}, in.data(), in.data(), nullptr, nullptr, 1);
        CHECK(agree(in.values(), out.values(), 0, 0));
      }
    }
  });
}

TEST_CASE("arithmetic on two arrays, or an array and a value, equals ATen's") {
  on_every_target([] {
    const at::Tensor pairs = at::cat({at::cartesian_prod({special_values(), special_values()}), at::randn({9, 2})});
    for (const int64_t count : {int64_t{1}, int64_t{5}, int64_t{32}, pairs.size(0)}) {
      for (const auto& [a_step, b_step] : {std::array{1, 1}, {0, 1}, {1, 0}, {0, 0}}) {
        const at::Tensor a = pairs.select(1, 0).slice(0, a_step == 0 ? -1 : -count);
        const at::Tensor b = pairs.select(1, 1).slice(0, b_step == 0 ? -1 : -count);
        using enum Formula;
        const std::vector<std::tuple<Formula, double, at::Tensor>> all{{Add, 1, a + b},
                                                                       {Add, -1, a - b},
                                                                       {Multiply, 0, a * b},
                                                                       {Divide, 0, a / b},
                                                                       {Minimum, 0, at::minimum(a, b)},
                                                                       {Maximum, 0, at::maximum(a, b)},
                                                                       {Less, 0, a < b},
                                                                       {LessOrEqual, 0, a <= b},
                                                                       {Equal, 0, a == b},
                                                                       {Unequal, 0, a != b}};
        for (const auto& [formula, factor, exact] : all) {
          CAPTURE(count, a_step, b_step, formula);
          const Guarded left(a), right(b), out(at::zeros({count}));
          element_kernels()->apply({formula, factor, count, 0, {0, a_step == 0}, {0, b_step == 0}}, out.data(),
                                   left.data(), right.data(), nullptr, 1);
          CHECK(agree(out.values(), exact.to(at::kFloat).expand({count}), 0, 0));
        }
      }
    }
  });
}

/// Rows of ordinary values, of values far from 0, and with each thing that is not finite.
at::Tensor varied_rows(int64_t width) {
  const at::Tensor x = at::randn({7, width}) * 3;
  x[0] += 100;
  x[1][-1] = kNaN;
  x[2][0] = kInf;
  x[3][width / 2] = -kInf;
  x[4] = -kInf;
  x[5] -= 200;
  return x;
}

TEST_CASE("norms of rows match ATen's") {
  on_every_target([] {
    for (const int64_t width : {1, 3, 8, 16, 21, 130}) {
      const at::Tensor x = varied_rows(width), w = at::randn({width}), b = at::randn({width});
      const at::Tensor exact = x.to(at::kDouble);
      const Guarded weight(w), bias(b);
      for (const bool centre : {true, false}) {
        CAPTURE(width, centre);
        const at::Tensor plain =
            centre ? at::layer_norm(exact, {width}, {}, {}, 1e-3) : at::rms_norm(exact, {width}, {}, 1e-3);
        const Guarded in(x), out(x * kNaN);
        dense_kernels()->normalize({width, weight.data(), bias.data(), 1e-3F, centre}, in.data(), out.data(),
                                   x.size(0));
        CHECK(agree(out.values(), plain * w + b, 1e-5, 1e-4));
        dense_kernels()->normalize({.width = width, .eps = 1e-3F, .centre = centre}, in.data(), in.data(), x.size(0));
        CHECK(agree(in.values(), plain, 1e-5, 1e-4));
      }
    }
  });
}

TEST_CASE("the backward pass of a norm matches ATen's") {
  on_every_target([] {
    for (const int64_t width : {1, 3, 8, 16, 21, 130}) {
      for (const bool centre : {true, false}) {
        CAPTURE(width, centre);
        const at::Tensor x = at::randn({5, width}), w = at::randn({width}), grad = at::randn({5, width});
        const Tensors leaves{x.to(at::kDouble).requires_grad_(), w.to(at::kDouble).requires_grad_()};
        const at::Tensor y = centre ? at::layer_norm(leaves[0], {width}, leaves[1], {}, 0.1)
                                    : at::rms_norm(leaves[0], {width}, leaves[1], 0.1);
        const Tensors exact = torch::autograd::grad({y}, leaves, {grad.to(at::kDouble)});
        const Guarded in(x), weight(w), grads(grad), weight_grad(at::ones({width})), bias_grad(at::ones({width}));
        norm_kernels()->normalize_backward({width, weight.data(), nullptr, 0.1F, centre}, in.data(), grads.data(),
                                           grads.data(), weight_grad.data(), bias_grad.data(), 5);
        CHECK(agree(grads.values(), exact[0], 1e-5, 1e-5));
        CHECK(agree(weight_grad.values(), exact[1] + 1, 1e-5, 1e-5));
        CHECK(agree(bias_grad.values(), grad.sum(0) + 1, 1e-5, 1e-5));
      }
    }
  });
}

TEST_CASE("a rotation is a product of complex numbers, and can be undone") {
  on_every_target([] {
    for (const int64_t half : {1, 3, 16, 21}) {
      CAPTURE(half);
      const at::Tensor x = at::randn({3, 2, half}), angles = at::randn({half});
      const at::Tensor turned = at::complex(x.select(1, 0), x.select(1, 1)) * at::polar(at::ones({half}), angles);
      const Guarded cos(angles.cos()), sin(angles.sin()), in(x), out(x * kNaN);
      norm_kernels()->rotate(cos.data(), sin.data(), half, 1, in.data(), out.data(), 3);
      CHECK(agree(out.values(), at::view_as_real(turned).mT(), 1e-6, 1e-6));
      norm_kernels()->rotate(cos.data(), sin.data(), half, -1, out.data(), out.data(), 3);
      CHECK(agree(out.values(), x, 1e-6, 1e-6));
    }
  });
}

TEST_CASE("softmax and its logarithm match ATen's") {
  on_every_target([] {
    for (const int64_t width : {1, 3, 8, 16, 21, 130}) {
      CAPTURE(width);
      const at::Tensor x = varied_rows(width);
      const Guarded in(x), out(x * kNaN);
      dense_kernels()->softmax(in.data(), out.data(), x.size(0), width, false);
      CHECK(agree(out.values(), x.to(at::kDouble).softmax(1), 3e-6, 0));
      dense_kernels()->softmax(in.data(), in.data(), x.size(0), width, true);
      CHECK(agree(in.values(), x.to(at::kDouble).log_softmax(1), 1e-6, 1e-6));
    }
  });
}

TEST_CASE("the passes that round match ATen's at any length") {
  on_every_target([] {
    const at::Tensor values = many_values();
    for (const int64_t count : {int64_t{0}, int64_t{1}, int64_t{7}, int64_t{16}, int64_t{19}, values.numel()}) {
      const at::Tensor x = values.slice(0, values.numel() - count).to(at::kDouble), grad = at::rand({count});
      const Tensors exact{x, at::gelu(x), at::gelu_backward(grad.to(at::kDouble), x), x.relu().square(),
                          2 * grad * x.relu()};
      for (std::size_t pass = 0; pass < exact.size(); ++pass) {
        CAPTURE(count, pass);
        const Guarded in(x.to(at::kFloat)), grads(grad), halves(at::zeros({count}, at::kBFloat16));
        pointwise_kernels()->to_bfloat16(static_cast<Pass>(pass), in.data(), grads.data(), halves.data<uint16_t>(),
                                         count);
        pointwise_kernels()->to_float(static_cast<Pass>(pass), in.data(), grads.data(), grads.data(), count);
        CHECK(agree(grads.values(), exact[pass], 1e-6, 5e-7));
        CHECK(agree(halves.values(), grads.values().to(at::kBFloat16), 0, 0));
      }
    }
    for (const Pass pass : {Pass::Gelu, Pass::SquaredRelu}) {
      const at::Tensor x = values.to(at::kDouble);
      const Guarded in(values), out(values * kNaN);
      pointwise_kernels()->with_slope(pass, in.data(), out.data(), values.numel());
      CHECK(agree(out.values(), pass == Pass::Gelu ? at::gelu(x) : x.relu().square(), 1e-6, 5e-7));
      CHECK(agree(in.values(), pass == Pass::Gelu ? at::gelu_backward(at::ones_like(x), x) : 2 * x.relu(), 1e-6, 5e-7));
    }
    // Any bits, ties and NaNs, in a number that threads share unevenly.
    const at::Tensor bits = at::randint(INT32_MIN, INT32_MAX, {33'335}, at::kInt);
    const at::Tensor any = at::cat({bits, bits.bitwise_and(~0x7FFF), bits.bitwise_or(0x7FFF0000)}).view(at::kFloat);
    CHECK(agree(rounded(any, at::kBFloat16), any.to(at::kBFloat16), 0, 0));
  });
}

/// The gradient and the output of the kernel, for `packed` [sequences, length, 3, heads, head_width].
Tensors attend(const at::Tensor& packed, const at::Tensor& mask, bool causal, const at::Tensor& output_grad) {
  const AttentionKernels& kernels = *attention_kernels();
  const Guarded in(packed), seen(mask.defined() ? mask : at::empty({0})), given(output_grad);
  const Guarded output(output_grad * kNaN), grad(packed * kNaN);
  const Guarded scratch(at::full({kernels.scratch_size(packed.size(1), packed.size(4))}, kNaN));
  const int64_t width = packed.size(3) * packed.size(4);
  const AttentionHeads heads{.queries = in.data(),
                             .query_stride = 3 * width,
                             .length = packed.size(1),
                             .keys = in.data() + width,
                             .key_stride = 3 * width,
                             .key_length = packed.size(1),
                             .mask = mask.defined() ? seen.data<bool>() : nullptr,
                             .heads = packed.size(3),
                             .kv_heads = packed.size(3),
                             .head_width = packed.size(4),
                             .causal = causal,
                             .end = packed.size(0) * packed.size(3),
                             .scratch = scratch.data()};
  kernels.forward(heads, output.data());
  kernels.backward(heads, given.data(), grad.data(), grad.data() + width);
  scratch.values();
  return {grad.values(), output.values()};
}

/// The same from ATen, in double precision.
Tensors attend_exactly(const at::Tensor& packed, const at::Tensor& mask, bool causal, const at::Tensor& output_grad) {
  const int64_t length = packed.size(1);
  at::Tensor visible = at::ones({1, 1, length, length}, at::kBool);
  if (causal) visible = visible.tril();
  if (mask.defined()) visible = visible & mask.view({-1, 1, 1, length});
  const at::Tensor exact = packed.to(at::kDouble).requires_grad_();
  const at::Tensor parts = exact.permute({2, 0, 3, 1, 4});
  const at::Tensor output = std::get<0>(at::_scaled_dot_product_attention_math(
                                            parts[0], parts[1], parts[2], at::where(visible, 0, -kInf).to(at::kDouble)))
                                .transpose(1, 2);
  return {torch::autograd::grad({output}, {exact}, {output_grad.to(at::kDouble)})[0], output.detach()};
}

TEST_CASE("attention matches ATen's at any length and head width, forward and backward") {
  on_every_target([] {
    for (const auto& [length, heads, width] :
         {std::array{1, 1, 1}, {2, 3, 2}, {15, 2, 5}, {16, 1, 8}, {17, 3, 12}, {33, 2, 16}, {5, 2, 37}, {70, 1, 64}}) {
      for (const auto& [causal, masked] : {std::array{false, false}, {false, true}, {true, false}, {true, true}}) {
        CAPTURE(length, heads, width, causal, masked);
        const at::Tensor packed = at::randn({3, length, 3, heads, width}), grad = at::randn({3, length, heads, width});
        const at::Tensor mask = masked ? at::rand({3, length}) < 0.6 : at::Tensor();
        if (masked) mask[0].zero_();
        const Tensors got = attend(packed, mask, causal, grad), exact = attend_exactly(packed, mask, causal, grad);
        CHECK(agree(got[0], exact[0], 1e-5, 1e-5));
        CHECK(agree(got[1], exact[1], 1e-5, 1e-5));
      }
    }
  });
}

TEST_CASE("in attention, NaN and infinities reach what they reach in ATen's, and no other head") {
  on_every_target([] {
    for (const float special : {kNaN, kInf, -kInf}) {
      for (const int64_t part : {0, 1, 2}) {
        CAPTURE(special, part);
        const at::Tensor packed = at::randn({2, 19, 3, 2, 5}), grad = at::randn({2, 19, 2, 5});
        packed[0][17][part][0][4] = special;
        const Tensors got = attend(packed, {}, false, grad), exact = attend_exactly(packed, {}, false, grad);
        CHECK(!got[1].isfinite().all().item<bool>());
        CHECK(agree(got[1], exact[1], 1e-5, 1e-5));
        CHECK(agree(got[0], exact[0], 1e-5, 1e-5));
      }
    }
  });
}

}  // namespace
}  // namespace tensordict::detail::simd_test
