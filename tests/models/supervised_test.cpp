// Models and losses that would learn something else than was meant learn the right thing, or are refused.

#include <tensordict/core/io.h>
#include <tensordict/models/recipe.h>

#include <catch2/catch_approx.hpp>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>

#include "models/training.h"

namespace tensordict::supervised_test {

using Catch::Approx;
using testing::Regression;
using Steps = std::vector<SequentialTensorDict::Step>;
using Strings = std::vector<std::string>;

namespace {

/// Recorded actions of about 0.5 and 3.
struct Imitation {
  Imitation() {
    at::manual_seed(0);
    rows = TensorDict({{"obs", at::randn({200, 2})},
                       {"action", at::tensor({0.5F, 3.F}) + 0.05 * at::randn({200, 2})},
                       {"choice", at::randint(3, {200}, at::kLong)},
                       {"value", at::randn({200, 1})},
                       {"return", at::randn({200, 1})}},
                      {200});
    save(rows, dir / "rows.safetensors");
  }

  Recipe recipe(const std::string& model, const std::string& loss, const Strings& overrides = {}) const {
    return Recipe(dir.write("c.yaml", "data: {type: tensordict, path: rows.safetensors}\nmodel: " + model +
                                          "\nloss: " + loss + "\noptimizer: {lr: 0.03}\ntrain: {steps: 300}"),
                  {.overrides = overrides});
  }

  void check_acts_as_recorded(Trainer trainer) const {
    trainer.run();
    const at::Tensor mean = trainer.model()->forward(rows.copy()).get("a").mean(0);
    CHECK(mean[0].item<double>() == Approx(0.5).margin(0.05));
    CHECK(mean[1].item<double>() == Approx(3).margin(0.05));
  }

  void check_refused(const std::string& model, const std::string& loss, const std::string& cause) const {
    INFO(model + " " + loss);
    CHECK_ERROR(ConfigError, cause, recipe(model, loss).check());
    CHECK_ERROR(ConfigError, cause, recipe(model, loss).trainer({}));
  }

  testing::TempDir dir;
  TensorDict rows{{}, {}};
};

std::string actor(const std::string& fields) {
  return "{type: continuous_actor, in_keys: [obs], out_keys: [a, p, loc, scale], actions: 2, " + fields + "}";
}

std::string sequence(const std::string& modules) { return "{type: sequential, modules: [" + modules + "]}"; }

ModulePtr normed_model() {
  at::manual_seed(0);
  return std::make_shared<SequentialTensorDict>(
      Steps{{"trunk", std::make_shared<SequentialTensorDict>(make_module(torch::nn::Linear(3, 8), {"x"}, {"h"}),
                                                             make_module(torch::nn::BatchNorm1d(8), {"h"}, {"h"}))},
            {"norm", make_module(torch::nn::BatchNorm1d(8), {"h"}, {"h"})},
            {"head", make_module(torch::nn::Linear(8, 1), {"h"}, {"guess"})}});
}

/// Counts its calls in a buffer, in either mode.
class Counting : public TensorDictModule {
 public:
  Counting() : TensorDictModule({"h"}, {"h"}) {}

 private:
  void compute(TensorDict& td) override {
    calls_.add_(1);
    td.set("h", td.get("h") * gain_);
  }
  at::Tensor gain_ = register_parameter("gain", at::ones({1}));
  at::Tensor calls_ = register_buffer("calls", at::zeros({1}));
};

}  // namespace

TEST_CASE_METHOD(Imitation, "an actor that imitates under nll does what was recorded, whatever its bounds") {
  for (const char* bounds : {"low: -4, high: 4", "low: [-2, 2], high: [2, 6]"}) {
    INFO(bounds);
    for (const char* field : {"", ", distribution: tanh_normal"}) {
      check_acts_as_recorded(
          recipe(actor(bounds), std::string("{type: nll, in_keys: [loc, scale, action]") + field + "}").trainer({}));
    }
    const auto data = make_data(rows);
    check_acts_as_recorded(
        Trainer(parse_module(actor(bounds), data->specs()),
                std::make_shared<NllLoss>("loc", "scale", "action", ProbabilisticOptions{.family = Family::TanhNormal}),
                data, {.steps = 300, .optimizer = {.lr = 0.03}}));
  }
}

TEST_CASE_METHOD(Imitation, "an nll of another distribution than the actor's is refused") {
  const std::string loss = "{type: nll, in_keys: [loc, scale, action], distribution: ";
  check_refused(actor("low: -4, high: 4"), loss + "tanh_normal, low: -3, high: 3}", "the actor's bounds");
  check_refused(actor("low: -4, high: 4"), loss + "normal}", "the actor draws from a tanh_normal");
  check_refused(actor("distribution: normal"), loss + "tanh_normal}", "the actor draws from a normal");
  check_refused(actor("distribution: normal"), loss + "categorical}", "the actor draws from a normal");
}

TEST_CASE_METHOD(Imitation, "an nll on a discrete actor's logits is their cross-entropy") {
  const auto first_loss = [&](const std::string& type) {
    return recipe("{type: discrete_actor, in_keys: [obs], out_keys: [a, p, logits], actions: 3}",
                  "{type: " + type + ", in_keys: [logits, choice]}")
        .trainer({})
        .step()
        .at("loss");
  };
  CHECK(first_loss("nll") == first_loss("cross_entropy"));
}

TEST_CASE_METHOD(Imitation, "a model that replaces a target is refused") {
  const auto data = make_data(rows);
  const std::string plain = "{type: continuous_actor, in_keys: [obs], actions: 2}";
  CHECK_ERROR(ConfigError, "replaces the data's \"action\"",
              Trainer(parse_module(plain, data->specs()), std::make_shared<MseLoss>("loc", "action"), data, {}));
  const auto own = [](const at::Tensor& truth, const at::Tensor& guess) { return (truth - guess).square().sum(-1); };
  CHECK_ERROR(ConfigError, "replaces the data's \"action\"",
              Trainer(parse_module(plain, data->specs()), make_module(own, {"action", "loc"}, {"loss"}), data, {}));
  check_refused(plain, "{type: weighted_sum, terms: [{type: nll, in_keys: [loc, scale, action]}]}", "\"action\"");

  const std::string decoder = "{type: linear, in_keys: [obs], out_keys: [again], out_features: 2}";
  const std::string restores = "{type: mse, in_keys: [again, obs]}";
  check_refused(sequence("{type: linear, in_keys: [obs], out_features: 2}, " + decoder), restores, "\"obs\"");
  check_refused(sequence("{type: dropout, in_keys: [obs]}, " + decoder), restores, "\"obs\"");
  CHECK_ERROR(ConfigError, "a metric would take",
              recipe(plain, "{type: mean, in_keys: [loc]}", {"train.metrics=[{type: mae, in_keys: [loc, action]}]"})
                  .trainer({}));

  // A target that is only rescaled, and a prediction that has the name of an entry, are no mistakes.
  CHECK(recipe(sequence("{type: standardize, in_keys: [obs]}, " + decoder), restores).trainer({}).step().at("loss") >
        0);
  CHECK(recipe("{type: value_head, in_keys: [obs]}", "{type: mse, in_keys: [value, return]}")
            .trainer({})
            .step()
            .at("loss") > 0);
}

TEST_CASE_METHOD(Imitation, "a result that the loss needs and a later step overwrites is refused") {
  const std::string router = "{type: linear, in_keys: [obs], out_keys: [term], out_features: 2}";
  const std::string gate = "{type: add, in_keys: [obs, term], out_keys: [obs]}";
  const std::string loss = "{type: mean, in_keys: [term]}";
  const auto repeated = [](const std::string& modules) {
    return "{type: sequential, repeat: 3, modules: [" + modules + "]}";
  };
  check_refused(sequence(router + ", " + router), loss, "model.1 overwrites \"term\", which model.0 wrote");
  check_refused(repeated(router), loss, "overwrites \"term\"");
  check_refused(repeated(router + ", " + gate), loss, "overwrites \"term\"");
  check_refused(sequence(repeated(router) + ", {type: tanh, in_keys: [term], out_keys: [squashed]}"),
                "{type: mean, in_keys: [squashed]}", "overwrites \"term\"");
  check_refused("{type: residual, in_keys: [obs], module: " + sequence(router + ", " + router + ", " + gate) + "}",
                loss, "overwrites \"term\"");

  const std::string summed = sequence("{type: tanh, in_keys: [obs], out_keys: [total]}, " +
                                      repeated(router + ", {type: add, in_keys: [total, term], out_keys: [total]}"));
  CHECK(recipe(summed, "{type: mean, in_keys: [total]}").trainer({}).step().contains("loss"));
  CHECK(recipe(repeated(router + ", " + gate), "{type: mse, in_keys: [obs, action]}")
            .trainer({})
            .step()
            .contains("loss"));
}

TEST_CASE_METHOD(Regression, "a layer that a lambda captures is refused, with the way to register it") {
  torch::nn::Linear layer(1, 1);
  const ModulePtr captures =
      make_module([layer](const at::Tensor& x) mutable { return layer(x); }, {"guess"}, {"guess"});
  const auto run = [&](const ModulePtr& model, const ModulePtr& own_loss) {
    return Trainer(model, own_loss, make_data(rows), {.steps = 2}).run();
  };
  CHECK_ERROR(ConfigError, "make_module(layer",
              run(std::make_shared<SequentialTensorDict>(make_model(), captures), loss));
  CHECK_ERROR(ConfigError, "make_module(layer",
              run(make_model(), std::make_shared<SequentialTensorDict>(captures, loss)));

  // It may be registered elsewhere, or stay as it is; and a tensor of the moment may have a gradient.
  CHECK(run(std::make_shared<SequentialTensorDict>(make_model(), make_module(layer, {"guess"}, {"guess"}), captures),
            loss)
            .contains("loss"));
  for (const at::Tensor& weight : layer->parameters()) weight.requires_grad_(false);
  const ModulePtr tracks =
      make_module([](const at::Tensor& x) { return x.detach().requires_grad_() * 1; }, {"x"}, {"x"});
  CHECK(run(std::make_shared<SequentialTensorDict>(tracks, make_model(), captures), loss).contains("loss"));
}

TEST_CASE_METHOD(Regression, "a frozen part keeps its statistics, and goes by them") {
  const ModulePtr model = normed_model();
  const TensorDict before = state_dict(*model).clone();
  Trainer run(model, loss, make_data(rows),
              {.steps = 5, .optimizer = {.groups = {{.pattern = "trunk", .frozen = true}}}});
  run.run();
  CHECK(equal(state_dict(*model).get_tensordict("trunk"), before.get_tensordict("trunk")));
  CHECK(state_dict(*model).get({"norm", "running_mean"}).ne(0).all().item<bool>());

  // The rest learns what it would from the outputs of that part in evaluation mode.
  const auto parts = std::dynamic_pointer_cast<SequentialTensorDict>(normed_model())->steps();
  parts[0].module->eval();
  const TensorDict features = parts[0].module->forward(rows.copy()).detach();
  const auto rest = std::make_shared<SequentialTensorDict>(Steps(parts.begin() + 1, parts.end()));
  Trainer(rest, loss, make_data(features), {.steps = 5}).run();
  CHECK(allclose(state_dict(*rest), state_dict(*model).exclude({"trunk"}), 0, 1e-4));
}

TEST_CASE_METHOD(Regression, "a frozen part's buffers stay also if it writes them in any mode") {
  const auto parts = std::dynamic_pointer_cast<SequentialTensorDict>(make_model())->steps();
  const auto model =
      std::make_shared<SequentialTensorDict>(Steps{parts[0], {"count", std::make_shared<Counting>()}, parts[1]});
  Trainer run(model, loss, make_data(rows), {.optimizer = {.groups = {{.pattern = "*.gain", .frozen = true}}}});
  for (int step = 0; step < 4; ++step) run.step();
  CHECK(state_dict(*model).get({"count", "calls"}).item<int>() == 0);
}

TEST_CASE_METHOD(Regression, "initial weights that are ignored start fresh") {
  TensorDict stored = trained({.steps = 5}).copy();
  stored.set({"head", "0", "weight"}, at::ones({7, 8})).set({"head", "0", "bias"}, at::ones({7}));
  save(stored, dir / "plain.safetensors");
  save(TensorDict({{"module", stored}}, {}), dir / "wrapped.safetensors");
  save(stored.exclude({"head"}), dir / "headless.safetensors");
  const TensorDict expected = state_dict(*make_model()).set("trunk", stored.get_tensordict("trunk"));
  const auto start = [&](const std::string& name, const WeightEdits& edits) {
    return state_dict(*trainer({.init = dir / (name + ".safetensors"), .init_edits = edits}).model());
  };
  CHECK(equal(start("plain", {.ignore = {"head"}}), expected));
  CHECK(equal(start("wrapped", {.ignore = {"module.head"}, .rename = {{"module", ""}}}), expected));
  CHECK(equal(start("headless", {.ignore = {"head"}}), expected));
  CHECK_ERROR(ConfigError, "missing: head.0.weight", start("headless", {.ignore = {"trunk.0.bias"}}));
  CHECK_ERROR(ConfigError, "matches no weight", start("plain", {.ignore = {"haed"}}));
}

TEST_CASE("a head that starts fresh may be for other classes") {
  const testing::TempDir dir;
  const auto table = [&](const std::string& name, const Strings& classes) {
    std::string text = "x,kind\n";
    for (std::size_t i = 0; i < 60; ++i) text += c10::str(i % classes.size(), ",", classes[i % classes.size()], "\n");
    return "data.path=" + dir.write(name, text).string();
  };
  const auto config = dir.write("c.yaml", R"(
data: {type: table, columns: {x: [x], label: kind}, accuracy: [logits, label]}
model:
  type: sequential
  modules:
    - {type: mlp, name: trunk, in_keys: [x], out_keys: [h], out_features: 8, activate_last: true, activation: tanh}
    - {type: linear, name: head, in_keys: [h], out_keys: [logits], out_features: 2}
loss: {type: cross_entropy, in_keys: [logits, label]}
optimizer: {lr: 0.05}
train: {steps: 100})");
  Recipe(config, {.overrides = {table("a.csv", {"cat", "dog"})}}).trainer({.out = dir / "a"}).run();
  const OpenOptions tuned{.overrides = {table("b.csv", {"ant", "bee", "fly"}), "model.modules.head.out_features=3"},
                          .weights = dir / "a",
                          .edits = {.ignore = {"head"}}};
  CHECK(Recipe(config, tuned).trainer({}).run().at("accuracy") == 1);
}

TEST_CASE("an agent whose actor or critic captures a layer is refused") {
  Registry registry = Registry::builtin();
  registry.add_module("captures", [](const ModuleConfig& config) {
    const auto call = [layer = torch::nn::Linear(1, 1)](const at::Tensor& x) mutable { return layer(x); };
    return make_module(call, config.in_keys(), config.in_keys());
  });
  const testing::TempDir dir;
  const auto start = [&](const std::string& after_trunk, const std::string& after_critic) {
    const std::string model =
        sequence("{type: linear, in_keys: [obs], out_keys: [h], out_features: 1}, {type: " + after_trunk +
                 ", in_keys: [h]}, {type: continuous_actor, in_keys: [h]}");
    const std::string critic =
        sequence("{type: value_head, in_keys: [obs, action]}, {type: " + after_critic + ", in_keys: [value]}");
    const auto config =
        dir.write("c.yaml", "env: {type: pendulum}\nmodel: " + model +
                                "\ntrain: {algorithm: {type: sac, capacity: 1000, critic: " + critic + "}}");
    return Recipe(config, {}, registry).trainer({});
  };
  CHECK(start("identity", "identity").steps_done() == 0);
  CHECK_ERROR(ConfigError, "make_module(layer", start("captures", "identity"));
  CHECK_ERROR(ConfigError, "make_module(layer", start("identity", "captures"));
}

}  // namespace tensordict::supervised_test
