// Attention to ancestors, against the causal Transformer on each node's path.

#include <tensordict/models/modules.h>
#include <tensordict/nn/accelerate.h>
#include <tensordict/nn/compile.h>
#include <tensordict/nn/kernels/ancestors.h>
#include <tensordict/nn/simd/targets.h>
#include <tensordict/nn/state.h>

#include <torch/csrc/autograd/autograd.h>

#include <numeric>
#include <random>

#include "support/errors.h"

namespace tensordict::ancestor_attention_test {
namespace {

using Options = TransformerOptions;

/// In shuffled rows. Often a node continues the one before, so that some paths fill more than a vector.
std::vector<int64_t> shuffled_parents(std::mt19937& random, int64_t nodes, double chained) {
  std::vector<int64_t> row(nodes), parents(nodes);
  std::iota(row.begin(), row.end(), 0);
  std::ranges::shuffle(row, random);
  for (int64_t n = 0; n < nodes; ++n) {
    const bool follows = std::bernoulli_distribution(chained)(random);
    const int64_t above = follows ? n - 1 : std::uniform_int_distribution<int64_t>(-2, n - 1)(random);
    parents[row[n]] = above < 0 ? -1 : row[above];
  }
  return parents;
}

at::Tensor path_to(const std::vector<int64_t>& parents, int64_t node) {
  std::vector<int64_t> path;
  for (; node >= 0; node = parents[node]) path.insert(path.begin(), node);
  return at::tensor(path, at::kLong);
}

Options drawn_options(std::mt19937& random, int round) {
  const auto flip = [&] { return random() % 2 == 0; };
  Options options{.width = 12, .heads = 4, .decoder_layers = 2, .vocab_size = 7, .context = 40, .init_std = 0.3};
  options.positions = static_cast<Options::Positions>(round % 4);
  options.pool = static_cast<Options::Pool>(round % 3);
  options.activation = static_cast<Options::Activation>(round % 5);
  options.norm = flip() ? Options::Norm::Rms : Options::Norm::Layer;
  options.kv_heads = 1 << random() % 3;
  options.head_width = std::array{6, 16, 22}[random() % 3];
  options.features = flip() ? 3 : 0;
  options.out_features = flip() ? 5 : 0;
  options.rotary_stretch = flip() ? 1 : 4;
  for (bool* option :
       {&options.bias, &options.gated, &options.qk_norm, &options.embedding_norm, &options.pre_norm, &options.tie_head})
    *option = flip();
  return options;
}

Options of_forests(Options options) {
  options.attend = Options::Attend::Ancestors;
  return options;
}

detail::Ancestry ancestry_of(const std::vector<int64_t>& parents) {
  std::vector<int64_t> depths(parents.size());
  for (int64_t node = 0; node < std::ssize(parents); ++node) depths[node] = path_to(parents, node).numel() - 1;
  return {at::tensor(parents, at::kLong), at::tensor(depths, at::kLong)};
}

TEST_CASE("Attention to ancestors gives the values and gradients of the causal Transformer on each path") {
  std::mt19937 random(1);
  for (int round = 0; round < 24; ++round) {
    CAPTURE(round);
    at::manual_seed(round);
    const Options options = drawn_options(random, round);
    const at::ScalarType dtype = round < 12 ? at::kFloat : at::kDouble;
    const auto causal = std::make_shared<Transformer>(options);
    const auto shared = std::make_shared<Transformer>(of_forests(options));
    load_state_dict(*shared, state_dict(*causal));
    causal->to(dtype);
    shared->to(dtype);
    const int64_t nodes = round == 0 ? 1 : 30;
    const std::vector<int64_t> parents = shuffled_parents(random, nodes, round % 2 == 0 ? 0.3 : 0.97);
    const at::Tensor tokens = options.features > 0 ? at::randn({nodes, 3}, dtype) : at::randint(7, {nodes}, at::kLong);

    std::vector<at::Tensor> ends;
    for (int64_t node = 0; node < nodes; ++node) {
      const at::Tensor path = tokens.index_select(0, path_to(parents, node)).unsqueeze(0);
      const at::Tensor logits = causal->forward(TensorDict({{"tokens", path}}, {1})).get("logits")[0];
      ends.push_back(options.pool == Options::Pool::None ? logits[-1] : logits);
    }
    const at::Tensor expected = at::stack(ends);
    const TensorDict forest({{"tokens", tokens}, {"parent", at::tensor(parents, at::kLong)}}, {nodes});
    const at::Tensor found = shared->forward(forest).get("logits");
    const double slack = dtype == at::kFloat ? 2e-4 : 1e-10;
    const auto is_close = [&](const at::Tensor& a, const at::Tensor& b) {
      return a.allclose(b, 0, slack * (1 + b.abs().max().item<double>()));
    };
    REQUIRE(found.sizes() == expected.sizes());
    CHECK(is_close(found, expected));

    const at::Tensor pull = at::randn_like(expected);
    (expected * pull).sum().backward();
    (found * pull).sum().backward();
    for (const auto& weight : causal->named_parameters()) {
      CAPTURE(weight.key());
      CHECK(is_close(shared->named_parameters()[weight.key()].grad(), weight->grad()));
    }
  }
}

TEST_CASE("The kernel of attention to ancestors equals its plain path, with dropout and in second derivatives") {
  std::mt19937 random(2);
  const detail::Ancestry forest = ancestry_of(shuffled_parents(random, 300, 0.9));
  const at::Tensor packed = at::randn({300, (4 + 2 * 2) * 10}), pull = at::randn({300, 4 * 10});
  const auto derive = [&](at::ScalarType dtype, double dropout) {
    at::manual_seed(3);
    const at::Tensor x = packed.to(dtype, false, true).requires_grad_();
    const at::Tensor mixed = detail::ancestor_attention(x, forest, 4, 2, dropout);
    const at::Tensor first = torch::autograd::grad({mixed}, {x}, {pull.to(dtype)}, true)[0];
    const at::Tensor again = torch::autograd::grad({mixed}, {x}, {pull.to(dtype)}, true, true)[0];
    return at::cat({mixed, first, torch::autograd::grad({again.square().sum()}, {x})[0]}, 1).to(at::kDouble);
  };
  for (const double dropout : {0.0, 0.4}) {
    const at::Tensor plain = derive(at::kDouble, dropout);
    detail::for_each_simd_target([&](const char* target) {
      CAPTURE(target, dropout);
      CHECK(derive(at::kFloat, dropout).allclose(plain, 1e-3, 1e-3));
    });
    CHECK(plain.allclose(derive(at::kDouble, 0)) == (dropout == 0));
  }
}

TEST_CASE("Attention to ancestors takes a star whose nodes squared would not fit, also when it is accelerated") {
  constexpr int64_t kNodes = 200'000;
  const auto model = std::make_shared<Transformer>(
      of_forests({.width = 4, .heads = 1, .decoder_layers = 1, .vocab_size = 3, .init_std = 0.5}));
  const at::Tensor parent = at::zeros({kNodes}, at::kLong);
  parent[0] = -1;
  const TensorDict star({{"tokens", at::arange(kNodes).remainder(3)}, {"parent", parent}}, {kNodes});
  const at::Tensor logits = accelerate(model)->forward(star.copy()).get("logits");
  logits.square().mean().backward();
  const at::Tensor few = model->forward(star.index({at::indexing::Slice(0, 4)})).get("logits");
  CHECK(logits[kNodes - 1].allclose(few[(kNodes - 1) % 3], 1e-4, 1e-5));
}

TEST_CASE("Attention to ancestors refuses by name what it cannot do") {
  const Options small = of_forests({.width = 4, .heads = 1, .decoder_layers = 1, .vocab_size = 3, .context = 2});
  Options with_encoder = small;
  with_encoder.encoder_layers = 1;
  CHECK_ERROR(ConfigError, "no encoder_layers", Transformer(with_encoder));
  CHECK_ERROR(ConfigError, "takes no mask", Transformer(small, {.tokens_mask = "mask"}));
  const auto model = std::make_shared<Transformer>(small);
  const auto forest = [](const std::vector<int64_t>& parents) {
    return TensorDict({{"tokens", at::zeros({3}, at::kLong)}, {"parent", at::tensor(parents, at::kLong)}}, {3});
  };
  CHECK_ERROR(ShapeError, "a tree has 3 levels, but the context is 2", model->forward(forest({-1, 0, 1})));
  CHECK_ERROR(TreeError, "row 1", model->forward(forest({-1, 3, 0})));
  CHECK_ERROR(TreeError, "row", model->forward(forest({-1, 2, 1})));
  CHECK_ERROR(ShapeError, "[nodes]", model->forward(forest({-1, 0, 0}).set("tokens", at::zeros({3, 2}, at::kLong))));
  CHECK_ERROR(Error, "cannot be compiled or exported", compile(*model, forest({-1, 0, 0})));
}

}  // namespace
}  // namespace tensordict::ancestor_attention_test
