#include <tensordict/core/error.h>
#include <tensordict/nn/kernels/attention.h>
#include <tensordict/nn/kernels/linear.h>
#include <tensordict/nn/kernels/norm.h>
#include <tensordict/nn/kernels/pointwise.h>
#include <tensordict/nn/kernels/product.h>
#include <tensordict/nn/linear.h>
#include <tensordict/nn/optim/quick.h>
#include <tensordict/nn/simd/pointwise.h>
#include <tensordict/nn/simd/targets.h>

#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/autograd.h>

#include "nn/gradients.h"
#include "support/errors.h"

namespace tensordict::kernels_test {
namespace {

using namespace testing;

constexpr auto kGelu = detail::FusedActivation::Gelu;

TEST_CASE("oneDNN's products match at::linear, forward and backward, and repeat exactly") {
  if (!detail::onednn_supports(at::kFloat)) SKIP("built without oneDNN");
  at::manual_seed(0);
  for (const at::ScalarType product : {at::kFloat, at::kBFloat16}) {
    if (!detail::onednn_supports(product)) continue;
    for (const auto& [rows, in, out] :
         {std::array{1, 1, 1}, {1, 33, 7}, {5, 1, 9}, {9, 7, 1}, {130, 128, 65}, {37, 300, 270}}) {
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
  CHECK(at::allclose(detail::rounded_activation(kGelu, x, at::kFloat).to(at::kDouble), at::gelu(exact), 0, tolerance));
  CHECK(at::allclose(detail::rounded_activation_backward(kGelu, at::ones_like(x), x, at::kFloat).to(at::kDouble),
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
  if (!detail::packed_attention_supports(torch::ones({1, 48}))) SKIP("built without Highway");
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

TEST_CASE("the feed-forward step over many rows matches ATen's, with either activation and any weight frozen") {
  if (!detail::onednn_supports(at::kFloat)) SKIP("built without oneDNN");
  at::manual_seed(0);
  for (const auto activation : {kGelu, detail::FusedActivation::SquaredRelu}) {
    for (const auto& [rows, width, hidden] : {std::array{7, 6, 9}, {101, 1, 1}, {131, 21, 300}, {290, 70, 65}}) {
      for (const int frozen : {0, 1, 3, 5}) {
        CAPTURE(activation, rows, width, hidden, frozen);
        const Tensors x{leaf({1, rows, width}), leaf({hidden, width}), leaf({hidden}), leaf({5, hidden}), leaf({5})};
        Tensors trained = x;
        if (frozen < 5) x[frozen].requires_grad_(false);
        std::erase_if(trained, [](const at::Tensor& input) { return !input.requires_grad(); });
        const at::Tensor up = at::linear(x[0], x[1], x[2]);
        const at::Tensor expected = at::linear(activation == kGelu ? at::gelu(up) : up.relu().square(), x[3], x[4]);
        const at::Tensor got = detail::onednn_feed_forward(x[0], x[1], x[2], x[3], x[4], at::kFloat, activation);
        check_close(with_gradients(got, trained), with_gradients(expected, trained), 2e-4);
      }
    }
  }
}

TEST_CASE("a layer norm matches ATen's over rows that several threads share") {
  at::manual_seed(0);
  const Tensors x{leaf({7, 150, 70}), leaf({70}), leaf({70})};
  check_close(with_gradients(detail::normalized(x[0], {x[1], x[2], 1e-5}), x),
              with_gradients(at::layer_norm(x[0], {70}, x[1], x[2]), x), 1e-4);
  check_close(with_gradients(detail::normalized(x[0], {.eps = 1e-5}), {x[0]}),
              with_gradients(at::layer_norm(x[0], {70}), {x[0]}), 1e-5);
}

TEST_CASE("heads are normalised or rotated, or both, as in double precision") {
  at::manual_seed(0);
  for (const auto& [normalizes, rotates] : {std::array{true, false}, {false, true}, {true, true}}) {
    CAPTURE(normalizes, rotates);
    Tensors x{leaf({3, 90, 7 * 10})};
    if (normalizes) x.insert(x.end(), {leaf({10}), leaf({10}), leaf({10}), leaf({10})});
    const at::Tensor angles = torch::randn({90, 1, 5});
    const auto run = [&](at::ScalarType dtype) {
      detail::HeadPreparation how{3, 2, x.size() > 1};
      if (how.normalizes) how.query_norm = {x[1].to(dtype), x[2].to(dtype), 1e-3};
      if (how.normalizes) how.key_norm = {x[3].to(dtype), x[4].to(dtype), 1e-3};
      if (rotates) how.rotation = {angles.cos().to(dtype), angles.sin().to(dtype)};
      return with_gradients(detail::prepared_heads(x[0].to(dtype), how).to(at::kFloat), x);
    };
    check_close(run(at::kFloat), run(at::kDouble), 1e-4);
  }
}

TEST_CASE("attention with groups, a second sequence and dropout matches ATen's from the same seed") {
  detail::for_each_simd_target([](const char* target) {
    for (const auto& [length, keys, groups, width] :
         {std::array{19, 0, 1, 5}, {33, 0, 3, 16}, {3, 40, 2, 7}, {40, 3, 6, 20}}) {
      for (const double dropout : {0.0, 0.3}) {
        CAPTURE(target, length, keys, groups, width, dropout);
        at::manual_seed(0);
        const bool self = keys == 0;
        Tensors x{leaf({2, length, (self ? 6 + 2 * groups : 6) * width})};
        if (!self) x.push_back(leaf({2, keys, 2 * groups * width}));
        const at::Tensor mask = torch::rand({2, self ? length : keys}) < 0.8;
        at::Tensor visible = mask.view({2, 1, 1, -1}).expand({2, 1, length, -1});
        if (self) visible = visible.tril();
        const auto heads = [&](const at::Tensor& side_by_side) {
          return side_by_side.unflatten(2, {-1, width}).transpose(1, 2);
        };
        const Tensors pairs = heads(x.back()).slice(1, -2 * groups).chunk(2, 1);
        at::manual_seed(1);
        const at::Tensor expected = at::scaled_dot_product_attention(heads(x[0]).slice(1, 0, 6), pairs[0], pairs[1],
                                                                     visible, dropout, false, {}, /*enable_gqa=*/true);
        at::manual_seed(1);
        const at::Tensor got =
            detail::packed_attention(x[0], 6, mask, self, {groups, dropout, self ? at::Tensor() : x[1]});
        check_close(with_gradients(got, x), with_gradients(expected.transpose(1, 2).flatten(2), x), 2e-5);
      }
    }
  });
}

TEST_CASE("in a long sequence, dropout is fair, follows the seed, and is the same in every pass and instruction set") {
  constexpr int64_t kLength = 260;
  // Equal scores and one-hot values make the result the weights themselves.
  const at::Tensor zeros = at::zeros({2, kLength, 3 * kLength});
  const at::Tensor revealing = at::cat({zeros, at::eye(kLength).expand({2, -1, -1})}, 2);
  const auto attend = [](const at::Tensor& packed, int seed) {
    at::manual_seed(seed);
    return detail::packed_attention(packed, 2, {}, false, {1, 0.25});
  };
  if (!detail::packed_attention_supports(revealing)) SKIP("built without Highway");
  const at::Tensor factors = attend(revealing, 0).view({2, kLength, 2, kLength}).transpose(1, 2) * kLength;
  const at::Tensor kept = (factors != 0).to(at::kFloat);
  CHECK(at::allclose(factors, kept / 0.75));
  CHECK(std::abs(kept.mean().item<double>() - 0.75) < 0.004);
  const at::Tensor other = (attend(revealing, 1).view({2, kLength, 2, kLength}).transpose(1, 2) != 0).to(at::kFloat);
  for (const at::Tensor& neighbour : {kept.roll(1, 0), kept.roll(1, 1), kept.roll(1, 2), kept.roll(1, 3), other})
    CHECK(std::abs(((kept - 0.75) * (neighbour - 0.75)).mean().item<double>()) < 0.003);

  const at::Tensor x = leaf({2, kLength, 4 * 4});
  const at::Tensor heads = x.view({2, kLength, 4, 4}).transpose(1, 2);
  const at::Tensor weights = (heads.slice(1, 0, 2).matmul(heads.slice(1, 2, 3).mT()) / 2).softmax(-1) * factors;
  const Tensors expected = with_gradients(weights.matmul(heads.slice(1, 3)).transpose(1, 2).flatten(2), {x});
  detail::for_each_simd_target([&](const char*) { check_close(with_gradients(attend(x, 0), {x}), expected, 1e-4); });
  const auto gradient = [&](bool recorded) {
    return torch::autograd::grad({attend(x, 0).square().sum()}, {x}, {}, recorded, recorded);
  };
  check_close(gradient(true), gradient(false), 1e-4);
}

TEST_CASE("attention allocates nothing that grows with the square of the length, even with a mask and dropout") {
  const at::Tensor x = leaf({1, 2000, 24});
  if (!detail::packed_attention_supports(x)) SKIP("built without Highway");
  struct Largest : c10::MemoryReportingInfoBase {
    std::atomic<int64_t> bytes = 0;
    void reportMemoryUsage(void* /*data*/, int64_t size, size_t /*total*/, size_t /*reserved*/,
                           c10::Device /*device*/) override {
      bytes = std::max(bytes.load(), size);
    }
    bool memoryProfilingEnabled() const override { return true; }
  };
  const auto largest = std::make_shared<Largest>();
  const c10::DebugInfoGuard watch(c10::DebugInfoKind::PROFILER_STATE, largest);
  detail::packed_attention(x, 2, torch::rand({1, 2000}) < 0.9, true, {.dropout = 0.1}).sum().backward();
  CHECK(largest->bytes >= x.numel() * 4);
  CHECK(largest->bytes < 2000 * 2000 / 4);
}

TEST_CASE("the optimizer's step on many weights, shared among threads, matches ATen's") {
  at::manual_seed(0);
  Tensors ours, theirs;
  std::vector<detail::Moments> our_moments, their_moments;
  for (const std::vector<int64_t>& shape : {std::vector<int64_t>{601, 501}, {7}, {130, 130}}) {
    ours.push_back(leaf(shape));
    theirs.push_back(ours.back().detach().clone().requires_grad_());
    for (std::vector<detail::Moments>* moments : {&our_moments, &their_moments}) {
      moments->push_back({at::zeros(shape), at::zeros(shape), at::zeros({})});
    }
  }
  REQUIRE(detail::has_many_weights(ours));
  for (int step = 0; step < 3; ++step) {
    for (std::size_t i = 0; i < ours.size(); ++i) {
      ours[i].mutable_grad() = at::randn_like(ours[i]);
      theirs[i].mutable_grad() = ours[i].grad().clone();
    }
    CHECK(std::abs(detail::quick_gradient_norm(ours) / detail::gradient_norm(theirs) - 1) < 1e-4);
    detail::quick_adamw_update(ours, our_moments, {.lr = 0.1}, 3);
    detail::adamw_update(theirs, their_moments, {.lr = 0.1}, 3);
    check_close(ours, theirs, 1e-5);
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
}  // namespace tensordict::kernels_test
