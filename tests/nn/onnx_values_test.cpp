// Exported operations give ATen's values where that is hardest: on NaN, infinities, ties and odd sizes.

#include <torch/nn/functional/padding.h>
#include <torch/nn/functional/upsampling.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/upsampling.h>

#include "nn/onnx_functions.h"

namespace tensordict::testing::onnx_values_test {
namespace {

using at::Tensor;
namespace F = torch::nn::functional;

Tensor awkward_numbers() {
  const Tensor sizes = at::tensor({0.F, 1e-30F, 1e-8F, 1e-4F, 0.1F, 0.5F, 0.999F, 1.F, 1.5F, 2.F, 2.5F, 3.F, 7.F, 25.F,
                                   100.F, 12345.F, 1e30F, INFINITY});
  return at::cat({sizes, -sizes, at::tensor({NAN})});
}

/// Small whole numbers, and in each row another share of NaN and infinities.
Tensor awkward_rows(at::IntArrayRef shape) {
  const Tensor odd = at::tensor({NAN, INFINITY, -INFINITY});
  at::manual_seed(0);
  std::vector<int64_t> of_rows(shape.size(), 1);
  of_rows[0] = shape[0];
  return at::where(at::rand(shape) < at::rand(of_rows).pow(4), odd.index({at::randint(odd.size(0), shape, at::kLong)}),
                   at::randint(-2, 3, shape));
}

/// To a relative 1e-5, and to `slack`.
void check_values(const Functions::List& list, const Tensor& x, double slack = 1e-37) {
  for (const auto& [name, function] : list) {
    INFO(name);
    Functions module({{"y", function}});
    const TensorDict td({{"x", x}}, {x.size(0)});
    Tensor got;
    CHECK_NOTHROW(got = exported(module, td.index({at::indexing::Slice(0, 2)})).run(td).at("y"));
    const Tensor wanted = function(x);
    if (!got.defined()) continue;
    REQUIRE(got.sizes().vec() == wanted.sizes().vec());
    const Tensor wrong =
        got.is_floating_point() ? ~got.isclose(wanted, 1e-5, slack, /*equal_nan=*/true) : got != wanted;
    const Tensor rows = wrong.reshape({x.size(0), -1}).any(1).nonzero().flatten().slice(0, 0, 4);
    std::string shown;
    for (const Tensor& row : rows.unbind()) {
      const auto text = [&](const Tensor& of) {
        const Tensor flat = of[row].flatten().slice(0, 0, 8).to(at::kDouble).contiguous();
        return c10::str(at::ArrayRef(flat.const_data_ptr<double>(), flat.numel()));
      };
      shown += text(x) + " gives " + text(got) + ", not " + text(wanted) + "\n";
    }
    if (!shown.empty()) FAIL_CHECK(shown);
  }
}

Tensor left(const Tensor& x) { return x.select(1, 0); }
Tensor right(const Tensor& x) { return x.select(1, 1); }

}  // namespace

TEST_CASE("exported functions of one number give ATen's values at awkward ones") {
  check_values({OF_X(x.abs()),
                OF_X(x.neg()),
                OF_X(x.sign()),
                OF_X(x.reciprocal()),
                OF_X(x.exp()),
                OF_X(x.expm1()),
                OF_X(x.log()),
                OF_X(x.log1p()),
                OF_X(x.log2()),
                OF_X(x.log10()),
                OF_X(x.sqrt()),
                OF_X(x.rsqrt()),
                OF_X(x.square()),
                OF_X(x.sin()),
                OF_X(x.cos()),
                OF_X(x.tan()),
                OF_X(x.asin()),
                OF_X(x.acos()),
                OF_X(x.atan()),
                OF_X(x.sinh()),
                OF_X(x.cosh()),
                OF_X(x.tanh()),
                OF_X(x.asinh()),
                OF_X(x.acosh()),
                OF_X(x.atanh()),
                OF_X(x.erf()),
                OF_X(x.floor()),
                OF_X(x.ceil()),
                OF_X(x.round()),
                OF_X(x.round(1)),
                OF_X(x.round(-1)),
                OF_X(x.trunc()),
                OF_X(x.nan_to_num()),
                OF_X(x.isnan()),
                OF_X(x.isinf()),
                OF_X(x.isfinite()),
                OF_X(x.to(at::kBool)),
                OF_X(x.logical_not()),
                OF_X(x.pow(2)),
                OF_X(x.pow(3)),
                OF_X(x.pow(0.5)),
                OF_X(x.pow(-0.5)),
                OF_X(x.pow(-1)),
                OF_X(x.pow(0)),
                OF_X(at::pow(2, x)),
                OF_X(x.clamp(-1, 2)),
                OF_X(x.clamp(2, -1)),
                OF_X(x.clamp_min(0)),
                OF_X(x.clamp_max(0)),
                OF_X(x.relu()),
                OF_X(at::relu6(x)),
                OF_X(at::hardtanh(x)),
                OF_X(at::leaky_relu(x)),
                OF_X(at::threshold(x, 1, 5)),
                OF_X(at::prelu(x, at::full({1}, 0.25))),
                OF_X(at::softplus(x)),
                OF_X(at::softplus(x, 2, 1)),
                OF_X(at::log_sigmoid(x)),
                OF_X(at::floor_divide(x, 0.1)),
                OF_X(x.remainder(0.1))},
               awkward_numbers());
  // Runtimes have their own approximations of these, whose error is absolute.
  check_values({OF_X(x.sigmoid()), OF_X(at::elu(x)), OF_X(at::selu(x)), OF_X(at::celu(x, 2)), OF_X(at::hardsigmoid(x)),
                OF_X(at::hardswish(x)), OF_X(at::silu(x)), OF_X(at::mish(x)), OF_X(at::gelu(x, "tanh")),
                OF_X(at::gelu(x.clamp(-1e30, 1e30))), OF_X(x.to(at::kDouble).cos())},
               awkward_numbers(), 2e-6);
}

TEST_CASE("exported functions of two numbers give ATen's values at awkward ones") {
  const Tensor pairs = at::cartesian_prod({awkward_numbers(), awkward_numbers()});
  check_values({OF_X(left(x) + right(x)),
                OF_X(left(x) - right(x)),
                OF_X(left(x) * right(x)),
                OF_X(left(x) / right(x)),
                OF_X(at::div(left(x), right(x), "trunc")),
                OF_X(at::div(left(x), right(x), "floor")),
                OF_X(at::floor_divide(left(x), right(x))),
                OF_X(at::atan2(left(x), right(x))),
                OF_X(left(x).pow(right(x))),
                OF_X(at::maximum(left(x), right(x))),
                OF_X(at::minimum(left(x), right(x))),
                OF_X(left(x).clamp_min(right(x))),
                OF_X(left(x).clamp(-right(x), right(x))),
                OF_X(left(x).lerp(right(x), 1)),
                OF_X(left(x).lerp(right(x), 0.25)),
                OF_X(left(x) == right(x)),
                OF_X(left(x) != right(x)),
                OF_X(left(x) < right(x)),
                OF_X(left(x) <= right(x)),
                OF_X(left(x) >= right(x)),
                OF_X(at::logical_xor(left(x), right(x))),
                OF_X(at::where(left(x) > 0, left(x), right(x)))},
               pairs);
  // ATen's vector code gives NaN where the quotient overflows, and its scalar code does not.
  const Tensor tame =
      pairs.index({~(left(pairs).isfinite() & right(pairs).ne(0) & (left(pairs) / right(pairs)).isinf())});
  check_values({OF_X(left(x).remainder(right(x))), OF_X(left(x).fmod(right(x)))}, tame);

  const Tensor sizes = at::tensor({1L, 2L, 3L, 7L, (1L << 31) + 5, (1L << 53) + 1, (1L << 60) + 3});
  const Tensor whole =
      at::cartesian_prod({at::cat({sizes, -sizes, sizes.slice(0, 0, 1) * 0}), at::cat({sizes, -sizes})});
  check_values(
      {OF_X(at::floor_divide(left(x), right(x))), OF_X(at::div(left(x), right(x), "trunc")),
       OF_X(left(x).remainder(right(x))), OF_X(left(x).fmod(right(x))), OF_X(left(x) / right(x)),
       OF_X(at::maximum(left(x), right(x))), OF_X(at::minimum(left(x), right(x))), OF_X(x.clamp(-5, 5)), OF_X(x.relu()),
       OF_X(x.sign()), OF_X(x.abs()), OF_X(x.sum(1)), OF_X(x.cumsum(1)), OF_X(x.amax(1)), OF_X(x.amin(1)),
       OF_X(x.argmax(1)), OF_X(std::get<0>(x.sort(1))), OF_X(left(x) < right(x)), OF_X(x.repeat({1, 9}).amax(1))},
      whole);
}

TEST_CASE("exported reductions give ATen's values among NaN, infinities and ties") {
  for (const int64_t width : {1, 5, 37}) {
    CAPTURE(width);
    check_values({OF_X(x.sum(1)),
                  OF_X(x.mean(1)),
                  OF_X(x.prod(1)),
                  OF_X(x.cumsum(1)),
                  OF_X(x.amax(1)),
                  OF_X(x.amin(1)),
                  OF_X(x.argmax(1)),
                  OF_X(x.argmin(1, true)),
                  OF_X(std::get<0>(x.max(1))),
                  OF_X(std::get<1>(x.min(1))),
                  OF_X(x.t().amax(0)),
                  OF_X(x.t().argmax(0)),
                  OF_X(x * 0 + x.max()),
                  OF_X(x.isnan() * x.argmin()),
                  OF_X(x.any(1)),
                  OF_X(x.all(1)),
                  OF_X(x.logsumexp(1)),
                  OF_X(x.var(1, false)),
                  OF_X(x.norm(0, 1)),
                  OF_X(x.norm(1, 1)),
                  OF_X(x.norm(2, 1)),
                  OF_X(x.norm(3, 1)),
                  OF_X(x.norm(INFINITY, 1)),
                  OF_X(x.norm(-INFINITY, 1)),
                  OF_X(std::get<0>(x.sort(1))),
                  OF_X(x.argsort(true, 1, false)),
                  OF_X(x.argsort(true, 1, true)),
                  OF_X(std::get<0>(x.topk((width + 1) / 2))),
                  OF_X(std::get<0>(x.topk(1, 1, false))),
                  OF_X(x.softmax(1)),
                  OF_X(x.log_softmax(1)),
                  OF_X(at::cosine_similarity(x, x.flip(1)))},
                 awkward_rows({200, width}), 1e-6);
  }
}

TEST_CASE("exported layers give ATen's values among NaN and infinities, and far from zero") {
  const Tensor weight = at::arange(1, 9, at::kFloat).view({1, 2, 2, 2});
  check_values({OF_X(at::max_pool2d(x, 2)), OF_X(at::max_pool2d(x, 3, 2, 1)), OF_X(at::avg_pool2d(x, 3, 2, 1)),
                OF_X(at::adaptive_avg_pool2d(x, {1, 1})), OF_X(at::conv2d(x, weight)), OF_X(x.matmul(x.mT())),
                OF_X(at::layer_norm(x, {7})), OF_X(at::rms_norm(x, {7})), OF_X(at::group_norm(x, 2)), OF_X(x.tril())},
               awkward_rows({60, 2, 5, 7}), 1e-5);
  check_values({OF_X(x.var(-1)), OF_X(at::layer_norm(x, {8})), OF_X(at::group_norm(x, 1)), OF_X(x.softmax(-1)),
                OF_X(x.logsumexp(-1))},
               at::randn({20, 2, 8}) + 3000, 2e-3);
}

TEST_CASE("exported resizing reads the places that ATen reads") {
  using Options = F::InterpolateFuncOptions;
  const auto with = [](const Options::mode_t& mode, bool corners = false) {
    return Options().mode(mode).align_corners(corners);
  };
  const Options nearest = Options().mode(torch::kNearest);
  const std::vector<std::vector<Options>> by_rank{
      {nearest, with(torch::kNearestExact), with(torch::kLinear), with(torch::kLinear, true)},
      {nearest, with(torch::kNearestExact), with(torch::kBilinear), with(torch::kBilinear, true), with(torch::kBicubic),
       with(torch::kBicubic, true)},
      {nearest, with(torch::kTrilinear)}};
  at::manual_seed(0);
  for (const std::vector<int64_t>& shape :
       std::vector<std::vector<int64_t>>{{3, 1, 160}, {3, 2, 10, 7}, {3, 1, 160, 7}, {3, 1, 4, 5, 6}}) {
    const std::size_t spatial = shape.size() - 2;
    for (const Options& way : by_rank[spatial - 1]) {
      CAPTURE(shape, way.mode().index(), way.align_corners().value_or(false));
      const auto resized = [&](const Tensor& x) {
        std::vector<Tensor> results;
        for (const int64_t size : {1, spatial < 3 ? 96 : 9}) {
          results.push_back(F::interpolate(x, Options(way).size(std::vector<int64_t>(spatial, size))).flatten(1));
        }
        for (const double factor : {2.0, 0.7, 1.1, 2.1}) {
          const Options by = Options(way).scale_factor(std::vector<double>(spatial, factor));
          results.push_back(F::interpolate(x, Options(by).recompute_scale_factor(false)).flatten(1));
        }
        return at::cat(results, 1);
      };
      check_values({OF_X(resized(x))}, at::randn(shape), 2e-4);
    }
  }
}

TEST_CASE("LibTorch's own layers, and tensors that are written out, are exported") {
  at::manual_seed(0);
  torch::nn::MultiheadAttention attention(4, 2);
  torch::nn::Upsample twice(torch::nn::UpsampleOptions().scale_factor(std::vector{2.0}).mode(torch::kNearest));
  const auto attend = [&](const Tensor& x, bool is_masked) {
    const Tensor steps = x.transpose(0, 1);
    const Tensor padding = is_masked ? x.select(2, 0) > x.select(2, 0).mean(1, true) : Tensor();
    const Tensor later = is_masked ? at::ones({x.size(1), x.size(1)}).triu(1) * -9 : Tensor();
    const auto [mixed, weights] = attention(steps, is_masked ? steps.cos() : steps, steps, padding, true, later);
    return at::cat({mixed.transpose(0, 1), weights}, 2);
  };
  Functions module({OF_X(attend(x, false)), OF_X(attend(x, true)), OF_X(twice(x.mT())),
                    OF_X(x * torch::tensor({1., 2., 3., 4.})), OF_X(F::pad(x, F::PadFuncOptions({0, 0, 1, 2})))});
  module.register_module("attention", attention);
  OnnxModel model = exported(module, noise({2, 6, 4}));
  model.check_agrees(module, noise({1, 6, 4}));
  model.check_agrees(module, noise({3, 9, 4}));
}

TEST_CASE("exported padding agrees with ATen in every mode, also where it crops") {
  const auto padded = [](const Tensor& x, const std::vector<int64_t>& sizes, const F::PadFuncOptions::mode_t& mode) {
    return F::pad(x, F::PadFuncOptions(sizes).mode(mode));
  };
  check_values(
      {OF_X(F::pad(x, F::PadFuncOptions({1, -2, 0, 3}).value(7))), OF_X(padded(x, {4, 2, 1, 0}, torch::kReflect)),
       OF_X(padded(x, {-3, 3, 1, -1}, torch::kReflect)), OF_X(padded(x, {6, 2, 1, 0}, torch::kReplicate)),
       OF_X(padded(x, {-2, 2, 1, -1}, torch::kReplicate)), OF_X(padded(x, {5, 2, 0, 1}, torch::kCircular)),
       OF_X(at::reflection_pad2d(x, {1, 2, 2, 0})), OF_X(at::replication_pad1d(x.flatten(2), {1, 2}))},
      at::randn({3, 2, 4, 5}));
}

}  // namespace tensordict::testing::onnx_values_test
