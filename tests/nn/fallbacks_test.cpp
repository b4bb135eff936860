// Whatever ATen's plain operations can do, each tuned layer can.

#include <tensordict/core/support/raw_memory.h>
#include <tensordict/nn/kernels/attention.h>
#include <tensordict/nn/kernels/dot_product.h>
#include <tensordict/nn/kernels/linear.h>
#include <tensordict/nn/kernels/norm.h>
#include <tensordict/nn/kernels/pointwise.h>
#include <tensordict/nn/kernels/product.h>
#include <tensordict/nn/linear.h>

#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#include <functional>
#include <string>

#include "nn/gradients.h"

namespace tensordict::fallbacks_test {
namespace {

using namespace testing;

constexpr auto kGelu = detail::FusedActivation::Gelu;
using Layer = std::function<at::Tensor(const Tensors&)>;

struct Tuned {
  std::string name;
  std::vector<std::vector<int64_t>> shapes;  // of the inputs
  Layer tuned;
  Layer plain;
  double tolerance = 1e-4;
};

// Of [2, heads, 19, 16]. The softmax is spelt out, since the gradient of ATen's has no forward-mode derivative.
at::Tensor reference_attention(const Tensors& qkv, const at::Tensor& visible) {
  const at::Tensor weights = (qkv[0].matmul(qkv[1].mT()) / 4).exp() * visible;
  return (weights / (weights.sum(-1, true) + ~visible.any(-1, true))).matmul(qkv[2]);
}

void add_attention(std::vector<Tuned>& layers, bool masked, bool causal) {
  // The first two queries of a causal sequence see nothing.
  const at::Tensor mask = at::arange(38).view({2, 19}) % 5 >= (masked ? 2 : 0);
  at::Tensor visible = mask.view({2, 1, 1, 19}).expand({2, 1, 19, 19});
  if (causal) visible = visible.tril();
  const std::string name = c10::str("attention, masked ", masked, ", causal ", causal);
  const at::Tensor given = masked ? visible : at::Tensor();
  const Layer dot_product = [=](const Tensors& x) {
    return detail::dot_product_attention({x[0], x[1], x[2], given, causal && !masked});
  };
  const Layer plain = [=](const Tensors& x) { return reference_attention(x, visible); };
  layers.push_back({"dot-product " + name, {3, {2, 3, 19, 16}}, dot_product, plain});
  if (!detail::packed_attention_supports(torch::ones({1, 48}))) return;
  layers.push_back(
      {"packed " + name,
       {{2, 19, 96}},
       [=](const Tensors& x) { return detail::packed_attention(x[0], 2, masked ? mask : at::Tensor(), causal); },
       [=](const Tensors& x) {
         const Tensors qkv = x[0].view({2, 19, 3, 2, 16}).permute({2, 0, 3, 1, 4}).unbind();
         return reference_attention(qkv, visible).transpose(1, 2).flatten(2);
       }});
}

// Grouped heads that attend to a second sequence, with dropout.
void add_grouped_attention(std::vector<Tuned>& layers) {
  if (!detail::packed_attention_supports(torch::ones({1, 48}))) return;
  const Layer tuned = [](const Tensors& x) {
    at::manual_seed(1);
    return detail::packed_attention(x[0], 4, {}, false, {2, 0.25, x[1]});
  };
  const Layer plain = [](const Tensors& x) {
    const at::Tensor pairs = x[1].view({2, 7, 2, 2, 4}).repeat_interleave(2, 3).permute({2, 0, 3, 1, 4});
    const at::Tensor weights = (x[0].view({2, 5, 4, 4}).transpose(1, 2).matmul(pairs[0].mT()) / 2).exp();
    at::manual_seed(1);
    return at::dropout(weights / weights.sum(-1, true), 0.25, true).matmul(pairs[1]).transpose(1, 2).flatten(2);
  };
  layers.push_back({"grouped attention", {{2, 5, 16}, {2, 7, 16}}, tuned, plain});
}

void add_norms(std::vector<Tuned>& layers) {
  const auto rms = [](const at::Tensor& x) { return x * (x.square().mean(-1, true) + 0.1).rsqrt(); };
  layers.push_back({"RMS norm",
                    {{3, 5, 6}, {6}},
                    [](const Tensors& x) { return detail::normalized(x[0], {x[1], {}, 0.1, false}); },
                    [=](const Tensors& x) { return rms(x[0]) * x[1]; }});
  const at::Tensor angles = torch::randn({5, 1, 3});
  const Layer tuned = [=](const Tensors& x) {
    return detail::prepared_heads(
        x[0], {2, 1, true, {x[1], {}, 0.1, false}, {x[2], {}, 0.1, false}, {angles.cos(), angles.sin()}});
  };
  const Layer plain = [=](const Tensors& x) {
    const at::Tensor heads = x[0].view({3, 5, 4, 6});
    const at::Tensor normal = rms(heads.slice(2, 0, 3)) * at::stack({x[1], x[1], x[2]});
    const at::Tensor across = at::cat({-normal.slice(3, 3), normal.slice(3, 0, 3)}, 3);
    const at::Tensor twice = angles.repeat({1, 1, 2});
    return at::cat({normal * twice.cos() + across * twice.sin(), heads.slice(2, 3)}, 2).flatten(2);
  };
  layers.push_back({"prepared heads", {{3, 5, 24}, {6}, {6}}, tuned, plain});
}

std::vector<Tuned> tuned_layers() {
  const Layer linear = [](const Tensors& x) { return at::linear(x[0], x[1], x[2]); };
  std::vector<Tuned> layers{{"fast_linear",
                             {{128, 128}, {128, 128}, {128}},
                             [](const Tensors& x) { return fast_linear(x[0], x[1], x[2]); },
                             linear}};
  for (const at::ScalarType product : {at::kFloat, at::kBFloat16}) {
    if (!detail::onednn_supports(product)) continue;
    const double tolerance = product == at::kFloat ? 1e-4 : 5e-2;
    layers.push_back({c10::str("linear in ", product),
                      {{2, 8, 6}, {4, 6}, {4}},
                      [=](const Tensors& x) { return detail::onednn_linear(x[0], x[1], x[2], product); },
                      linear,
                      tolerance});
    layers.push_back(
        {c10::str("feed-forward in ", product),
         {{2, 8, 6}, {32, 6}, {32}, {4, 32}, {4}},
         [=](const Tensors& x) { return detail::onednn_feed_forward(x[0], x[1], x[2], x[3], x[4], product); },
         [](const Tensors& x) { return at::linear(at::gelu(at::linear(x[0], x[1], x[2])), x[3], x[4]); },
         tolerance});
    layers.push_back(
        {c10::str("feed-forward of many rows in ", product),
         {{2, 50, 6}, {32, 6}, {32}, {4, 32}, {4}},
         [=](const Tensors& x) { return detail::onednn_feed_forward(x[0], x[1], x[2], x[3], x[4], product); },
         [](const Tensors& x) { return at::linear(at::gelu(at::linear(x[0], x[1], x[2])), x[3], x[4]); },
         tolerance});
  }
  add_grouped_attention(layers);
  add_norms(layers);
  for (const bool masked : {false, true}) {
    for (const bool causal : {false, true}) add_attention(layers, masked, causal);
  }
  return layers;
}

// Checks that `use` gets the same from each tuned layer as from its plain one, given inputs that are leaves.
void check_every_layer(const std::function<Tensors(const Layer&, const Tensors&)>& use) {
  at::manual_seed(0);
  for (const Tuned& layer : tuned_layers()) {
    CAPTURE(layer.name);
    Tensors inputs;
    for (const auto& shape : layer.shapes) inputs.push_back((torch::randn(shape) / 4).requires_grad_());
    check_close(use(layer.tuned, inputs), use(layer.plain, inputs), layer.tolerance);
  }
}

at::Tensor pattern(const at::Tensor& like) { return at::arange(like.numel(), at::kFloat).cos().view(like.sizes()); }

// The gradients of the squared norm of the gradients of `loss`, both of which can be differentiated again.
Tensors slope_gradients(const at::Tensor& loss, const Tensors& inputs) {
  at::Tensor penalty = torch::zeros({});
  for (const at::Tensor& slope : torch::autograd::grad({loss}, inputs, {}, true, true)) {
    penalty = penalty + slope.square().sum();
  }
  return torch::autograd::grad({penalty}, inputs, {}, true, true);
}

class ForwardMode {
 public:
  ForwardMode() = default;
  ForwardMode(const ForwardMode&) = delete;
  ForwardMode& operator=(const ForwardMode&) = delete;
  ~ForwardMode() { torch::autograd::forward_ad::exit_dual_level(level_); }

  at::Tensor dual(const at::Tensor& x) const { return at::_make_dual(x, pattern(x), level_); }
  at::Tensor tangent(const at::Tensor& x) const { return std::get<1>(at::_unpack_dual(x, level_)); }

 private:
  uint64_t level_ = torch::autograd::forward_ad::enter_dual_level();
};

TEST_CASE("tuned layers take the zero tensor that is the gradient of sgn") {
  check_every_layer(
      [](const Layer& layer, const Tensors& x) { return torch::autograd::grad({layer(x).sgn().sum()}, x); });
}

TEST_CASE("tuned layers take a gradient penalty through abs") {
  check_every_layer([](const Layer& layer, const Tensors& x) {
    // The offset keeps every value far from the kink, where rounding would flip a sign.
    const at::Tensor y = layer(x);
    const at::Tensor slope =
        torch::autograd::grad({(y + pattern(y).sign() * 50).abs().sum()}, {x[0]}, {}, true, true)[0];
    at::Tensor loss = slope.square().sum();
    for (const at::Tensor& input : x) loss = loss + input.sum();  // so that each has a gradient
    return torch::autograd::grad({loss}, x);
  });
}

TEST_CASE("tuned layers take a lazily negated gradient") {
  check_every_layer([](const Layer& layer, const Tensors& x) {
    const at::Tensor y = layer(x);
    return torch::autograd::grad({y}, x, {at::_neg_view(pattern(y))});
  });
}

TEST_CASE("tuned layers take a lazily negated tensor as any input") {
  check_every_layer([](const Layer& layer, const Tensors& x) {
    Tensors all;
    for (std::size_t i = 0; i < x.size(); ++i) {
      Tensors lazy = x;
      lazy[i] = at::_neg_view(x[i]);
      for (const at::Tensor& result : with_gradients(layer(lazy), x)) all.push_back(result);
    }
    return all;
  });
}

TEST_CASE("tuned layers take a zero tensor as any input") {
  check_every_layer([](const Layer& layer, const Tensors& x) {
    Tensors all;
    for (std::size_t i = 0; i < x.size(); ++i) {
      Tensors lazy = x;
      lazy[i] = at::_efficientzerotensor(x[i].sizes());
      all.push_back(layer(lazy));
    }
    return all;
  });
}

TEST_CASE("tuned layers have second and third derivatives") {
  check_every_layer([](const Layer& layer, const Tensors& x) {
    Tensors all = slope_gradients(layer(x).square().mean(), x);
    for (const at::Tensor& third : torch::autograd::grad({all[0].square().sum()}, x)) all.push_back(third);
    return all;
  });
}

TEST_CASE("tuned layers have second derivatives when only one input has a gradient, and it is no leaf") {
  check_every_layer([](const Layer& layer, const Tensors& x) {
    Tensors all;
    for (std::size_t i = 0; i < x.size(); ++i) {
      Tensors frozen;
      for (const at::Tensor& input : x) frozen.push_back(input.detach());
      frozen[i] = x[i].sin();
      all.push_back(slope_gradients(layer(frozen).square().mean(), {x[i]})[0]);
    }
    return all;
  });
}

TEST_CASE("tuned layers have forward-mode derivatives, of their results and of their gradients") {
  check_every_layer([](const Layer& layer, const Tensors& x) {
    const ForwardMode mode;
    Tensors all;
    for (std::size_t i = 0; i < x.size(); ++i) {
      Tensors duals = x;
      duals[i] = mode.dual(x[i]);
      all.push_back(mode.tangent(layer(duals)));
    }
    const at::Tensor y = layer(x);
    for (const at::Tensor& grad : torch::autograd::grad({y}, x, {mode.dual(torch::ones_like(y))})) {
      all.push_back(mode.tangent(grad));
    }
    return all;
  });
}

TEST_CASE("the input of a frozen fast_linear may be changed in place") {
  at::manual_seed(0);
  const at::Tensor x = leaf({128, 128}), w = torch::randn({128, 128});
  const at::Tensor stream = x.clone();
  stream.add_(fast_linear(stream, w));
  check_close(with_gradients(stream, {x}), with_gradients(x + at::linear(x, w), {x}), 1e-5);
}

TEST_CASE("the mask of packed attention may be reused before the backward pass") {
  if (!detail::packed_attention_supports(torch::ones({1, 48}))) SKIP("built without Highway");
  at::manual_seed(0);
  const at::Tensor packed = leaf({5, 48}), mask = at::arange(5) < 3;
  const at::Tensor mixed = detail::packed_attention(packed, 1, mask, false);
  const Tensors qkv = packed.chunk(3, -1);
  const at::Tensor expected = reference_attention(qkv, mask.clone().unsqueeze(0));
  mask.fill_(true);
  check_close(with_gradients(mixed, {packed}), with_gradients(expected, {packed}), 1e-5);
}

TEST_CASE("the fused feed-forward step refuses a bias that at::linear refuses") {
  if (!detail::onednn_supports(at::kFloat)) SKIP("built without oneDNN");
  const at::Tensor x = torch::ones({4, 4});
  CHECK_THROWS(detail::onednn_feed_forward(x, x, {}, x, torch::ones({4}, at::kDouble), at::kFloat));
  CHECK_THROWS(detail::onednn_feed_forward(x, x, {}, x, torch::ones({3}), at::kFloat));
}

TEST_CASE("pointwise passes read values and not memory, and tell autograd what they overwrite") {
  at::manual_seed(0);
  const at::Tensor x = torch::randn({16, 16});
  for (const at::Tensor& odd : {at::_neg_view(x), x.t(), at::_efficientzerotensor({16, 16})}) {
    CHECK(detail::rounded(odd, at::kBFloat16).equal(odd.to(at::kBFloat16)));
    CHECK(detail::rounded_activation(kGelu, odd, at::kFloat).equal(at::gelu(odd)));
    CHECK(detail::rounded_activation_backward(kGelu, odd, x, at::kFloat).equal(at::gelu_backward(odd, x)));
  }
  const at::Tensor grad = torch::ones({16, 16});
  const int64_t version = grad._version();
  const bool overwritten = detail::rounded_activation_backward(kGelu, grad, x, at::kFloat).is_same(grad);
  CHECK((grad._version() > version) == overwritten);
}

TEST_CASE("dot_product_attention has the bits of ATen's, in its result and its gradients") {
  at::manual_seed(0);
  const Tensors x{leaf({2, 3, 5, 8}), leaf({2, 3, 9, 8}), leaf({2, 3, 9, 8})};
  for (const double dropout : {0.0, 0.5}) {
    at::manual_seed(1);
    const at::Tensor ours = detail::dot_product_attention({x[0], x[1], x[2]}, dropout);
    CHECK_NOTHROW(slope_gradients(ours.square().sum(), x));
    at::manual_seed(1);
    check_close(with_gradients(ours, x),
                with_gradients(at::scaled_dot_product_attention(x[0], x[1], x[2], {}, dropout), x), 0);
  }
}

// Whether `work` calls an operation whose name has `part` in it.
bool calls(std::string_view part, const std::function<void()>& work) {
  static std::string names;
  names.clear();
  const at::CallbackHandle handle = at::addThreadLocalCallback(
      at::RecordFunctionCallback([](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
        names += std::string(call.name()) + " ";
        return nullptr;
      }));
  const auto remove = c10::make_scope_exit([&] { at::removeCallback(handle); });
  work();
  return names.find(part) != std::string::npos;
}

bool calls_atens_attention(const Tensors& qkv) {
  return calls("aten::scaled_dot_product_attention", [&] { detail::dot_product_attention({qkv[0], qkv[1], qkv[2]}); });
}

TEST_CASE("dot_product_attention keeps a gradient that is a zero tensor from ATen's fused kernel") {
  const Tensors x{leaf({2, 3, 5, 8}), leaf({2, 3, 9, 8}), leaf({2, 3, 9, 8})};
  Tensors grads;
  const auto takes_plain_path = [&](const at::Tensor& grad) {
    const at::Tensor y = detail::dot_product_attention({x[0], x[1], x[2]});
    return calls("aten::_safe_softmax", [&] { grads = torch::autograd::grad({y}, x, {grad}); });
  };
  CHECK(!takes_plain_path(at::zeros(x[0].sizes())));
  CHECK(takes_plain_path(at::_efficientzerotensor(x[0].sizes())));
  for (std::size_t i = 0; i < x.size(); ++i) CHECK(grads[i].equal(at::zeros_like(x[i])));
}

TEST_CASE("dot_product_attention keeps a zero tensor from ATen's fused kernel, and has the right gradients") {
  at::manual_seed(0);
  const Tensors x{leaf({2, 3, 5, 8}), leaf({2, 3, 9, 8}), leaf({2, 3, 9, 8})};
  CHECK(calls_atens_attention(x));
  for (std::size_t i = 0; i < x.size(); ++i) {
    Tensors lazy = x, dense = x;
    lazy[i] = at::_efficientzerotensor(x[i].sizes());
    dense[i] = at::zeros(x[i].sizes());
    const Tensors others{x[(i + 1) % 3], x[(i + 2) % 3]};
    CHECK(!calls_atens_attention(lazy));
    for (const double dropout : {0.0, 0.5}) {
      CAPTURE(i, dropout);
      at::manual_seed(1);
      const at::Tensor ours = detail::dot_product_attention({lazy[0], lazy[1], lazy[2]}, dropout);
      at::manual_seed(1);
      const at::Tensor expected = at::scaled_dot_product_attention(dense[0], dense[1], dense[2], {}, dropout);
      check_close(with_gradients(ours, others), with_gradients(expected, others), 1e-5);
    }
  }
}

TEST_CASE("a recording sees attention as ATen's one call") {
  const at::Tensor x = torch::ones({1, 1, 3, 16});
  detail::is_recording = true;
  const auto stop = c10::make_scope_exit([] { detail::is_recording = false; });
  CHECK(!detail::packed_attention_supports(torch::ones({1, 48})));
  CHECK(calls_atens_attention({x, x, x}));
  CHECK(calls_atens_attention({at::_efficientzerotensor(x.sizes()), x, x}));
}

}  // namespace
}  // namespace tensordict::fallbacks_test
