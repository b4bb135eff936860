// The registry's layers and policies, against LibTorch's own.

#include <tensordict/core/ops.h>
#include <tensordict/models/registry.h>
#include <tensordict/nn/accelerate.h>
#include <tensordict/nn/distributions.h>
#include <tensordict/nn/sequential.h>
#include <tensordict/nn/state.h>

#include <torch/nn/modules/rnn.h>

#include <support/errors.h>
#include <support/files.h>

namespace tensordict::layers_test {

using at::Tensor;

namespace {

ModulePtr build(const std::string& inputs, const std::string& model) {
  const testing::TempDir folder;
  return load_pipeline(folder.write("model.yaml", "inputs: {" + inputs + "}\nmodel: {" + model + "}\n"));
}

bool close(const Tensor& a, const Tensor& b) { return a.sizes() == b.sizes() && a.allclose(b, 1e-4, 1e-5); }

Tensor weight(const ModulePtr& module, const std::string& name) { return module->named_parameters()[name]; }

Tensor affine(const ModulePtr& module, const std::string& prefix, const Tensor& x) {
  return at::linear(x, weight(module, prefix + "weight"), weight(module, prefix + "bias"));
}

/// Runs `module` with two batch dimensions, and checks what must hold for every type: a clone gives the same, and
/// one backward pass from `key` reaches every parameter.
TensorDict run(const ModulePtr& module, c10::ArrayRef<Item> items, const Key& key = "y") {
  const TensorDict input(items, {2, 3});
  at::manual_seed(0);
  TensorDict output = module->forward(input.copy());
  at::manual_seed(0);
  CHECK(equal(module->deep_copy()->forward(input.copy()), output));
  module->zero_grad();
  if (!module->parameters().empty()) output.get(key).square().sum().backward();
  for (const auto& parameter : module->named_parameters()) {
    INFO(parameter.key());
    REQUIRE(parameter->grad().defined());
    CHECK(parameter->grad().abs().sum().item<double>() > 0);
  }
  return output;
}

/// A type that reads `x` of feature shape `shape` and writes `y`.
ModulePtr unary(const std::string& shape, const std::string& fields) {
  return build("x: {shape: " + shape + "}", "in_keys: [x], out_keys: [y], type: " + fields);
}

Tensor output_of(const ModulePtr& module, const Tensor& x) { return run(module, {{"x", x}}).get("y"); }

}  // namespace

TEST_CASE("activations and norms give what ATen gives") {
  const Tensor x = torch::randn({2, 3, 4});
  const std::map<std::string, Tensor> expected{{"relu", x.relu()},
                                               {"leaky_relu", at::leaky_relu(x)},
                                               {"elu", at::elu(x)},
                                               {"gelu", at::gelu(x)},
                                               {"silu", at::silu(x)},
                                               {"tanh", x.tanh()},
                                               {"sigmoid", x.sigmoid()},
                                               {"softplus", at::softplus(x)},
                                               {"identity", x},
                                               {"softmax", x.softmax(2)},
                                               {"log_softmax", x.log_softmax(2)},
                                               {"cast, dtype: float64", x.to(at::kDouble)},
                                               {"layer_norm", at::layer_norm(x, {4})},
                                               {"rms_norm, eps: 0.5", x / (x.square().mean(2, true) + 0.5).sqrt()}};
  for (const auto& [type, y] : expected) {
    INFO(type);
    CHECK(close(output_of(unary("[4]", type), x), y));
  }
}

TEST_CASE("linear layers and MLPs infer their input width and have Python's names") {
  const Tensor x = torch::randn({2, 3, 4});
  const ModulePtr linear = unary("[4]", "linear, out_features: 5");
  CHECK(close(output_of(linear, x), affine(linear, "", x)));
  const ModulePtr mlp = unary("[4]", "mlp, hidden: [6], out_features: 5, activation: tanh");
  CHECK(close(output_of(mlp, x), affine(mlp, "2.", affine(mlp, "0.", x).tanh())));
  CHECK(unary("[4]", "linear, out_features: 5, bias: false")->parameters().size() == 1);
}

TEST_CASE("dropout acts only in training") {
  const Tensor x = torch::ones({2, 3, 1000});
  const ModulePtr dropout = unary("[1000]", "dropout, p: 0.25");
  dropout->train();
  CHECK(std::abs((output_of(dropout, x) == 0).sum().item<double>() / 6000 - 0.25) < 0.03);
  dropout->eval();
  CHECK(output_of(dropout, x).equal(x));
}

TEST_CASE("an embedding looks up rows of its weight") {
  const ModulePtr module = build("x: {shape: [4], dtype: int64}",
                                 "type: embedding, in_keys: [x], out_keys: [y], num_embeddings: 7, embedding_dim: 5");
  const Tensor x = torch::randint(7, {2, 3, 4}, at::kLong);
  CHECK(output_of(module, x).equal(weight(module, "weight").index({x})));
}

TEST_CASE("convolutions take their rank from the input") {
  const Tensor x = torch::randn({2, 3, 2, 7, 7});
  const auto conv = [](const ModulePtr& module, const std::string& prefix, const Tensor& input, int64_t stride) {
    return at::conv2d(input, weight(module, prefix + "weight"), weight(module, prefix + "bias"), stride, 1);
  };
  const ModulePtr one = unary("[2, 7, 7]", "conv, out_channels: 4, stride: 2, padding: 1");
  CHECK(close(output_of(one, x), conv(one, "", x.flatten(0, 1), 2).unflatten(0, {2, 3})));
  const ModulePtr net = unary("[2, 7, 7]", "convnet, channels: [4, 5], padding: 1");
  CHECK(close(output_of(net, x),
              conv(net, "2.", conv(net, "0.", x.flatten(0, 1), 1).relu(), 1).relu().reshape({2, 3, -1})));
  CHECK(output_of(unary("[2, 7]", "conv, out_channels: 4"), x.select(3, 0)).sizes() == at::IntArrayRef{2, 3, 4, 5});
}

TEST_CASE("flatten, concat and add count dimensions from the features") {
  const Tensor a = torch::randn({2, 3, 4, 5});
  const Tensor b = torch::randn({2, 3, 5});
  const Tensor c = torch::randn({2, 3});
  const auto join = [&](const std::string& fields) {
    return run(build("a: {shape: [4, 5]}, b: {shape: [5]}, c: {shape: []}", "out_keys: [y], " + fields),
               {{"a", a}, {"b", b}, {"c", c}})
        .get("y");
  };
  CHECK(join("type: flatten, in_keys: [a]").equal(a.flatten(2)));
  CHECK(join("type: concat, in_keys: [a, a], dim: 0").equal(at::cat({a, a}, 2)));
  CHECK(join("type: concat, in_keys: [b, c]").equal(at::cat({b, c.unsqueeze(2)}, 2)));
  CHECK(join("type: add, in_keys: [b, a]").equal(a + b.unsqueeze(2)));
}

TEST_CASE("a residual adds its input to what its module makes of it") {
  const ModulePtr module =
      build("x: {shape: [4]}", "type: residual, in_keys: [x], module: {type: linear, in_keys: [x], out_features: 4}");
  const Tensor x = torch::randn({2, 3, 4});
  CHECK(close(run(module, {{"x", x}}, "x").get("x"), x + affine(module, "module.", x)));
}

TEST_CASE("a GRU and an LSTM match LibTorch's, over a sequence and step by step") {
  for (const bool lstm : {false, true}) {
    const std::string fields =
        lstm ? "type: lstm, state_keys: [h, c], out_keys: [y, h, c]" : "type: gru, state_keys: [h], out_keys: [y, h]";
    const std::string model = fields + ", in_keys: [x], hidden_size: 5, num_layers: 2";
    const ModulePtr whole = build("x: {shape: [6, 4]}", model);
    const Tensor x = torch::randn({2, 3, 6, 4});
    const TensorDict output = run(whole, {{"x", x}});

    const auto oracle = [&](auto reference) {
      load_state_dict(*reference, state_dict(*whole));
      return std::get<0>(reference->forward(x.flatten(0, 1))).unflatten(0, {2, 3});
    };
    const Tensor expected = lstm ? oracle(torch::nn::LSTM(torch::nn::LSTMOptions(4, 5).num_layers(2).batch_first(true)))
                                 : oracle(torch::nn::GRU(torch::nn::GRUOptions(4, 5).num_layers(2).batch_first(true)));
    CHECK(close(output.get("y"), expected));

    const ModulePtr stepwise = build("x: {shape: [4]}", model);
    load_state_dict(*stepwise, state_dict(*whole));
    TensorDict td({}, {2, 3});
    const at::NoGradGuard no_grad;
    for (int64_t t = 0; t < 6; ++t)
      CHECK(close(stepwise->forward(td.set("x", x.select(2, t))).get("y"), expected.select(2, t)));
    CHECK(close(td.get("h"), output.get("h")));
    CHECK_ERROR(ShapeError, "expected [2, 3, 2, 5]", stepwise->forward(td.set("h", torch::zeros({2, 3, 5}))));
  }
}

TEST_CASE("a discrete actor takes only allowed actions, and writes their log-probability") {
  const ModulePtr actor = build("x: {shape: [4]}, mask: {shape: [5], dtype: bool}",
                                "type: discrete_actor, in_keys: [x, mask], actions: 5, interaction: sample");
  const Tensor mask = (torch::arange(5) % 2 == 1).expand({2, 3, 5});
  const TensorDict td = run(actor, {{"x", torch::randn({2, 3, 4})}, {"mask", mask}}, "log_prob");
  CHECK((td.get("action") % 2 == 1).all().item<bool>());
  CHECK(close(td.get("log_prob"), Categorical(td.get("logits"), mask).log_prob(td.get("action"))));
}

TEST_CASE("a continuous actor and a probabilistic step stay within their bounds") {
  const ModulePtr actor =
      build("x: {shape: [4]}", "type: continuous_actor, in_keys: [x], actions: 2, hidden: [8], low: 2, high: 4");
  actor->train();
  const TensorDict td = run(actor, {{"x", torch::randn({2, 3, 4})}}, "action");
  const TanhNormal distribution(td.get("loc"), td.get("scale"), 2, 4);
  CHECK(td.get("log_prob").allclose(distribution.log_prob(td.get("action")).sum(-1), 1e-3, 1e-3));

  const ModulePtr step =
      build("loc: {shape: [2]}, scale: {shape: [2]}",
            "type: probabilistic, in_keys: [loc, scale], distribution: tanh_normal, low: 2, high: 4, "
            "interaction: mode");
  CHECK(close(step->forward(td).get("action"), td.get("loc").tanh() + 3));
}

TEST_CASE("the actor can be taken from an actor-critic") {
  const ModulePtr model = build("x: {shape: [4]}", R"(type: actor_critic,
    trunk: {type: linear, in_keys: [x], out_keys: [h], out_features: 6},
    actor: {type: discrete_actor, in_keys: [h], actions: 3},
    critic: {type: value_head, in_keys: [h]})");
  model->eval();
  const TensorDict td({{"x", torch::randn({5, 4})}}, {5});
  const TensorDict both = model->forward(td.copy());
  CHECK(close(both.get("value"), affine(model, "critic.0.", both.get("h"))));
  const auto actor = dynamic_cast<SequentialTensorDict&>(*model).select_subsequence({"action"});
  CHECK(equal(actor->forward(td), both.exclude({"value"})));
  CHECK(actor->parameters().size() == 4);
}

TEST_CASE("each member of an ensemble sees the same entries, and has its own weights") {
  const ModulePtr model = build("x: {shape: [4]}", R"(type: ensemble, copies: 2, modules: [
    {type: linear, in_keys: [x], out_features: 3}, {type: mlp, in_keys: [x], hidden: [5], out_features: 3}])");
  const at::Tensor x = torch::randn({5, 4}), all = model->forward({{{"x", x}}, {5}}).get("x");
  CHECK(all.sizes().equals({5, 4, 3}));
  CHECK(close(all.select(1, 1), affine(model, "1.", x)));
  CHECK(!close(all.select(1, 0), all.select(1, 1)));
}

TEST_CASE("a layer that cannot fit its input is a config error") {
  CHECK_ERROR(ConfigError, "in_features", unary("[4]", "linear, in_features: 3, out_features: 2"));
  CHECK_ERROR(ConfigError, "at least 1", unary("[4]", "mlp, hidden: [0], out_features: 2"));
  CHECK_ERROR(ConfigError, "relu", unary("[4]", "mlp, activation: rleu, out_features: 2"));
  CHECK_ERROR(ConfigError, "spatial", unary("[4]", "conv, out_channels: 2"));
  CHECK_ERROR(ConfigError, "must hold integers", unary("[4]", "embedding, num_embeddings: 2, embedding_dim: 2"));
  CHECK_ERROR(ConfigError, "no feature dimension", unary("[]", "softmax"));
  CHECK_ERROR(ConfigError, "1 feature dimensions", unary("[4]", "flatten, start_dim: 1"));
  CHECK_ERROR(ConfigError, "needs a factor", unary("[4]", "scale"));
  CHECK_ERROR(ConfigError, "two keys or more", unary("[4]", "add"));
  CHECK_ERROR(ConfigError, "[action, log_prob, logits]",
              build("x: {shape: [4]}", "type: discrete_actor, in_keys: [x], out_keys: [y, z], actions: 2"));
  CHECK_ERROR(ConfigError, "must write", unary("[4]", "residual, module: {type: relu, in_keys: [x]}"));
  CHECK_ERROR(ConfigError, "cannot be added",
              unary("[4]", "residual, module: {type: linear, in_keys: [x], out_keys: [y], out_features: 1}"));
  CHECK_ERROR(ConfigError, "floating-point",
              build("x: {shape: [4], dtype: int64}", "type: linear, in_keys: [x], out_features: 2"));
}

TEST_CASE("a network reads a nested entry as one vector") {
  const std::string inputs =
      "obs.cell: {shape: [], classes: 3}, obs.grid: {shape: [2, 2]}, obs.lit: {shape: [2], dtype: bool}, "
      "obs.ram: {shape: [1], dtype: uint8, classes: 256}";
  const Tensor cell = at::randint(3, {2, 3}, at::kLong), grid = at::randn({2, 3, 2, 2});
  const Tensor lit = at::rand({2, 3, 2}) > 0.5, ram = at::randint(256, {2, 3, 1}, at::kByte);
  const TensorDict seen({{"ram", ram}, {"cell", cell}, {"grid", grid}, {"lit", lit}}, {2, 3});
  const Tensor x = at::cat({at::one_hot(cell, 3), grid.flatten(2), lit, ram / 255}, -1);

  CHECK(close(run(build(inputs, "type: flatten, in_keys: [obs]"), {{"obs", seen}}, "obs").get("obs"), x));
  for (const auto& [model, layer] : {std::pair{"type: linear, out_features: 2, out_keys: [y]", "net."},
                                     {"type: mlp, out_features: 2, out_keys: [y]", "net.0."},
                                     {"type: value_head, out_keys: [y]", "net.0."},
                                     {"type: discrete_actor, actions: 4, out_keys: [a, p, y]", "net.net.0."}}) {
    INFO(model);
    const ModulePtr module = build(inputs, std::string("in_keys: [obs], ") + model);
    CHECK(close(run(module, {{"obs", seen}}).get("y"), affine(module, layer, x)));
    const auto accelerated = accelerate(module);
    for (int call = 0; call < 3; ++call) {
      CHECK(close(accelerated->forward(TensorDict({{"obs", seen}}, {2, 3})).get("y"), affine(module, layer, x)));
    }
    CHECK(accelerated->fallbacks().empty());
  }

  CHECK_THROWS(run(build(inputs, "type: flatten, in_keys: [obs]"), {{"obs", seen.copy().set("cell", cell + 3)}}));
  CHECK_ERROR(ConfigError, "\"obs.n\" is int64",
              build("obs.n: {shape: [], dtype: int64}", "type: mlp, in_keys: [obs], out_features: 1"));

  const ModulePtr standardize = build(inputs, "type: standardize, in_keys: [obs]");
  CHECK(standardize->out_keys() == Keys{Key{"obs", "grid"}});
}

TEST_CASE("a convolution reads pictures as environments give them") {
  const Tensor planes = at::randint(256, {2, 3, 2, 3, 6, 5}, at::kByte);  // frames, channels, height, width
  const Tensor one = planes.select(2, 0), grey = one.select(2, 0);
  for (const auto& [given, wanted] : {std::pair{planes, planes.flatten(2, 3)},
                                      {planes.movedim(3, -1), planes.flatten(2, 3)},
                                      {one, one},
                                      {one.movedim(2, -1), one},
                                      {grey, grey.unsqueeze(2)}}) {
    const ModulePtr module = build(c10::str("x: {shape: ", given.sizes().slice(2), ", dtype: uint8}"),
                                   "type: conv, in_keys: [x], out_keys: [y], out_channels: 2");
    const Tensor expected =
        at::conv2d(wanted.flatten(0, 1) / 255, weight(module, "net.weight"), weight(module, "net.bias"));
    CHECK(close(run(module, {{"x", given}}).get("y").flatten(0, 1), expected));
  }
}

TEST_CASE("orthogonal layers have the gain of what follows them, and no bias") {
  const auto check = [](const ModulePtr& module, const std::string& layer, double squared_gain) {
    const Tensor rows = weight(module, layer + "weight").flatten(1);
    CHECK(close(rows.mm(rows.t()), at::eye(rows.size(0)) * squared_gain));
    CHECK(!weight(module, layer + "bias").any().item<bool>());
  };
  const ModulePtr mlp = unary("[6]", "mlp, hidden: [4], out_features: 3, init: orthogonal");
  check(mlp, "0.", 2);
  check(mlp, "2.", 1);
  check(unary("[2, 5, 5]", "convnet, channels: [4], init: orthogonal"), "0.", 2);
}

}  // namespace tensordict::layers_test
