#include <tensordict/core/ops.h>
#include <tensordict/models/modules.h>
#include <tensordict/nn/state.h>

#include <torch/csrc/autograd/autograd.h>

#include "support/errors.h"

namespace tensordict::public_modules_test {

TEST_CASE("each public class is its YAML type, and can be copied") {
  const Specs inputs{{"x", {{5, 8}}}, {"y", {{5, 8}}}, {"t", {{5}, at::kLong, 8}}, {"m", {{5}, at::kBool}}};
  const TransformerOptions options{.width = 8, .heads = 2, .vocab_size = 8, .context = 5};
  const std::vector<std::pair<std::string, std::function<ModulePtr()>>> cases{
      {"mlp, in_keys: [x], hidden: [3], out_features: 2, activation: tanh",
       [] { return std::make_shared<Mlp>("x", "out", MlpOptions{8, {3}, 2, "tanh"}); }},
      {"mse, in_keys: [x, y, m]", [] { return std::make_shared<MseLoss>("x", "y", LossOptions{"m", "out"}); }},
      {"cross_entropy, in_keys: [x, t], label_smoothing: 0.2",
       [] {
         return std::make_shared<CrossEntropyLoss>("x", "t",
                                                   CrossEntropyOptions{.out_key = "out", .label_smoothing = 0.2});
       }},
      {"sequence_embedding, in_keys: [t], width: 8",
       [&] { return std::make_shared<SequenceEmbedding>(options, SequenceKeys{"t"}, "out"); }},
      {"attention, in_keys: [x, y], heads: 2",
       [&] {
         return std::make_shared<MultiHeadAttention>(options,
                                                     BlockWiring{.input = {"x"}, .memory = {{"y"}}, .output = "out"});
       }},
      {"decoder_block, in_keys: [x, m], heads: 2", [&] {
         return std::make_shared<TransformerBlock>(options,
                                                   BlockWiring{.input = {"x", "m"}, .causal = true, .output = "out"});
       }}};
  const TensorDict td({{"x", at::randn({2, 5, 8})},
                       {"y", at::randn({2, 5, 8})},
                       {"t", at::randint(8, {2, 5}, at::kLong)},
                       {"m", at::arange(5).lt(3).expand({2, 5})}},
                      {2});
  for (const auto& [fields, make] : cases) {
    INFO(fields);
    at::manual_seed(0);
    const ModulePtr parsed = parse_module("{out_keys: [out], type: " + fields + "}", inputs);
    at::manual_seed(0);
    const ModulePtr made = make()->deep_copy();
    CHECK(equal(state_dict(*made), state_dict(*parsed)));
    CHECK(made->forward(td.copy()).get("out").equal(parsed->forward(td.copy()).get("out")));
  }
}

TEST_CASE("public classes and parse_module name what is wrong") {
  CHECK_ERROR(ConfigError, "at least 1", Mlp("x", "y", {.in_features = 2}));
  CHECK_ERROR(ConfigError, "did you mean \"tanh\"", Mlp("x", "y", {2, {}, 2, "tahn"}));
  CHECK_ERROR(ConfigError, "must divide the width", TransformerBlock({.width = 6}, {.input = {"x"}, .output = "y"}));
  CHECK_ERROR(ConfigError, "a name of its own", WeightedSumLoss({{"a", nullptr}}));
  CHECK_ERROR(ConfigError, "parse_module:1:28: model: unknown field \"rate\"",
              parse_module("{type: tanh, in_keys: [x], rate: 1}", {{"x", {{1}}}}).get());
}

TEST_CASE("a Transformer has a second derivative at every size, which matches finite differences") {
  for (const auto& [width, length] : {std::pair<int64_t, int64_t>{12, 3}, {64, 64}}) {
    at::manual_seed(0);
    Transformer model({.width = width,
                       .encoder_layers = 1,
                       .decoder_layers = 1,
                       .features = 4,
                       .source_features = 4,
                       .init_std = 0.2},
                      {.source_mask = std::nullopt});
    const at::Tensor point = at::randn({4, length, 4});
    const at::Tensor direction = at::randn_like(point);
    const auto gradient = [&](const at::Tensor& x) {
      const at::Tensor y = model.forward(TensorDict({{"source", x}, {"tokens", x}}, {4})).get("logits");
      return torch::autograd::grad({y.sin().sum()}, {x}, {}, true, /*create_graph=*/true)[0];
    };
    const at::Tensor x = point.clone().requires_grad_();
    const at::Tensor product = torch::autograd::grad({(gradient(x) * direction).sum()}, {x})[0];

    model.to(at::kDouble);
    const auto shifted = [&](double by) {
      return gradient((point.to(at::kDouble) + by * direction.to(at::kDouble)).requires_grad_());
    };
    const at::Tensor expected = (shifted(1e-6) - shifted(-1e-6)) / 2e-6;
    CHECK(((product - expected).norm() / expected.norm()).item<double>() < 1e-3);
  }
}

}  // namespace tensordict::public_modules_test
