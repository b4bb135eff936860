#include <tensordict/core/error.h>
#include <tensordict/nn/kernels/attention.h>
#include <tensordict/nn/kernels/linear.h>
#include <tensordict/nn/kernels/pointwise.h>
#include <tensordict/nn/kernels/product.h>
#include <tensordict/nn/linear.h>
#include <tensordict/nn/simd/pointwise.h>

#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/autograd.h>

#include "nn/gradients.h"
#include "support/errors.h"

namespace tensordict {
namespace {

using namespace testing;

TEST_CASE("oneDNN's products match at::linear, forward and backward, and repeat exactly") {
  if (!detail::onednn_supports(at::kFloat)) SKIP("built without oneDNN");
  at::manual_seed(0);
  for (const at::ScalarType product : {at::kFloat, at::kBFloat16}) {
    if (!detail::onednn_supports(product)) continue;
    for (const auto& [rows, in, out] : {std::array{1, 1, 1}, {1, 33, 7}, {5, 1, 9}, {9, 7, 1}, {130, 128, 65}}) {
      CAPTURE(product, rows, in, out);
      const at::Tensor x = leaf({rows, 3, in}), w = leaf({out, in}), b = leaf({out});
      const auto run = [&] {
        return with_gradients(detail::onednn_linear(x.transpose(0, 1), w, b, product), {x, w, b});
      };
      const double tolerance = product == at::kFloat ? 1e-5 : 3e-2;
      check_close(run(), with_gradients(at::linear(x.transpose(0, 1), w, b), {x, w, b}), tolerance);
      check_close(run(), run(), 0);
      check_close(with_gradients(detail::onednn_linear(x.detach(), w, {}, product), {w}),
                  with_gradients(at::linear(x.detach(), w), {w}), tolerance);
    }
  }
}

TEST_CASE("the fused feed-forward step matches two linear layers around GELU") {
  if (!detail::onednn_supports(at::kFloat)) SKIP("built without oneDNN");
  at::manual_seed(0);
  for (const at::ScalarType product : {at::kFloat, at::kBFloat16}) {
    if (!detail::onednn_supports(product)) continue;
    for (const int64_t hidden : {7, 96}) {
      CAPTURE(product, hidden);
      const at::Tensor x = leaf({3, 5, 6}), up = leaf({hidden, 6}), down = leaf({4, hidden}), b = leaf({hidden}),
                       c = leaf({4});
      const double tolerance = product == at::kFloat ? 1e-5 : 3e-2;
      check_close(with_gradients(detail::onednn_feed_forward(x, up, b, down, c, product), {x, up, b, down, c}),
                  with_gradients(at::linear(at::gelu(at::linear(x, up, b)), down, c), {x, up, b, down, c}), tolerance);
      check_close(with_gradients(detail::onednn_feed_forward(x, up, {}, down, {}, product), {x, down}),
                  with_gradients(at::linear(at::gelu(at::linear(x, up)), down), {x, down}), tolerance);
    }
  }
}

TEST_CASE("rounding equals ATen's for any bits, and GELU is within 1e-6 of the exact one") {
  at::manual_seed(0);
  const at::Tensor bits = at::randint(INT32_MIN, INT32_MAX, {1 << 16}, at::kInt);
  const at::Tensor ties = bits.bitwise_and(~0x7FFF);
  const at::Tensor any = at::cat({bits, ties, bits.bitwise_or(0x7FFF0000)}).view(at::kFloat);
  CHECK(at::allclose(detail::rounded(any, at::kBFloat16), any.to(at::kBFloat16), 0, 0, /*equal_nan=*/true));

  const at::Tensor x = at::linspace(-20, 20, 1 << 16);
  const at::Tensor exact = x.to(at::kDouble);
  const double tolerance = detail::pointwise_kernels() != nullptr ? 1e-6 : 5e-6;  // ATen's own is less exact
  CHECK(at::allclose(detail::rounded_gelu(x, at::kFloat).to(at::kDouble), at::gelu(exact), 0, tolerance));
  CHECK(at::allclose(detail::rounded_gelu_backward(at::ones_like(x), x, at::kFloat).to(at::kDouble),
                     at::gelu_backward(at::ones_like(exact), exact), 0, tolerance));
}

TEST_CASE("fast_linear has second derivatives and a result that may be changed in place") {
  at::manual_seed(0);
  const at::Tensor x = leaf({4, 64, 96}), w = leaf({80, 96});
  const auto penalty = [&](const at::Tensor& y) {
    const at::Tensor slope = torch::autograd::grad({y.mul_(0.1).tanh().sum()}, {x}, {}, true, true)[0];
    return torch::autograd::grad({slope.square().sum()}, {x, w});
  };
  check_close(penalty(fast_linear(x, w)), penalty(at::linear(x, w)), 1e-4);
}

TEST_CASE("under autocast the products are rounded but the result stays float32") {
  at::manual_seed(0);
  const Linear layer(128, 128);
  for (const int64_t rows : {0, 2, 256}) {
    const at::Tensor x = torch::randn({rows, 128});
    at::autocast::set_autocast_enabled(at::kCPU, true);
    const at::Tensor rounded = layer.forward(x);
    at::autocast::set_autocast_enabled(at::kCPU, false);
    at::autocast::clear_cache();
    CHECK(rounded.scalar_type() == at::kFloat);
    CHECK(at::allclose(rounded, layer.forward(x), 0, 0.05));
    CHECK(rounded.equal(layer.forward(x)) == (rows == 0));
  }
}

TEST_CASE("packed attention matches ATen's at every length, head width and kind of mask") {
  if (!detail::packed_attention_supports(torch::ones({1, 48}), 1)) SKIP("built without Highway");
  at::manual_seed(0);
  for (const auto& [length, heads, width] : {std::array{2, 1, 16}, {15, 3, 5}, {16, 2, 32}, {17, 1, 48}, {70, 2, 64}}) {
    for (const bool causal : {false, true}) {
      for (const bool masked : {false, true}) {
        CAPTURE(length, heads, width, causal, masked);
        const at::Tensor packed = (torch::randn({3, length, 3 * heads * width}) * 2).requires_grad_();
        const at::Tensor mask = torch::rand({3, length}) < (masked ? 0.6 : 2);
        if (masked) mask[0].zero_();
        at::Tensor visible = mask.view({3, 1, 1, length}).expand({3, 1, length, length});
        if (causal) visible = visible.tril();
        const at::Tensor parts = packed.view({3, length, 3, heads, width}).permute({2, 0, 3, 1, 4});
        const at::Tensor expected = at::scaled_dot_product_attention(parts[0], parts[1], parts[2], visible);
        check_close(
            with_gradients(detail::packed_attention(packed, heads, masked ? mask : at::Tensor(), causal), {packed}),
            with_gradients(expected.transpose(1, 2).flatten(2), {packed}), 2e-5);
      }
    }
  }
}

TEST_CASE("a Linear clones its weights and refuses the wrong width") {
  const Linear layer(3, 2);
  const auto copy = std::dynamic_pointer_cast<Linear>(layer.clone());
  CHECK(copy->weight.equal(layer.weight));
  CHECK(!copy->weight.is_alias_of(layer.weight));
  CHECK_ERROR(ShapeError, "[5, 4]", layer.forward(torch::ones({5, 4})));
}

}  // namespace
}  // namespace tensordict
