#include <catch2/catch_approx.hpp>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>

#include "models/training.h"

namespace tensordict::optimizer_test {

using Catch::Approx;
using testing::Regression;
using Type = OptimizerOptions::Type;
using Schedule = OptimizerOptions::Schedule;

namespace {

/// The weights after ten steps on all the rows, each ended by `update`.
template <class MakeUpdate>
TensorDict descend(const MakeUpdate& make_update) {
  const ModulePtr model = Regression::make_model();
  auto update = make_update(*model);
  const TensorDict rows = Regression::make_rows();
  for (int64_t index = 0; index < 10; ++index) {
    model->zero_grad();
    at::mse_loss(model->forward(rows.copy()).get("guess"), rows.get("y")).backward();
    update(index);
  }
  return state_dict(*model);
}

TensorDict descend_with(const OptimizerOptions& options) {
  return descend([&](const TensorDictModule& model) {
    return [optimizer = Optimizer(model, options)](int64_t index) mutable { optimizer.step(index, 10); };
  });
}

}  // namespace

TEST_CASE("each schedule warms up linearly, ends at its last rate, and stays there") {
  const ModulePtr model = Regression::make_model();
  const Optimizer cosine(*model, {.lr = 1, .warmup_steps = 10});
  CHECK(cosine.rate(0, 111) == Approx(0.1));
  CHECK(cosine.rate(9, 111) == Approx(1));
  CHECK(cosine.rate(35, 111) == Approx(0.1 + 0.9 * 0.8535534));
  CHECK(cosine.rate(110, 111) == Approx(0.1));
  CHECK(cosine.rate(150, 111) == Approx(0.1));
  const Optimizer linear(*model, {.lr = 1, .schedule = Schedule::Linear, .final_lr = 0, .warmup_steps = 10});
  CHECK(linear.rate(35, 111) == Approx(0.75));
  CHECK(linear.rate(110, 111) == 0);
  CHECK(linear.rate(111, 111) == Approx(0.01));
  const Optimizer constant(*model, {.lr = 1, .schedule = Schedule::Constant, .warmup_steps = 10});
  CHECK(constant.rate(4, 111) == Approx(0.5));
  CHECK(constant.rate(110, 111) == 1);
}

TEST_CASE("SGD matches torch::optim") {
  struct Case {
    double momentum, weight_decay, clip;
    bool nesterov;
  };
  for (const Case& given : {Case{0, 0, 0, false}, {0.9, 0, 0, false}, {0.9, 0.1, 0, true}, {0.5, 0.1, 0.05, false}}) {
    const TensorDict expected = descend([&](const TensorDictModule& model) {
      const auto options = torch::optim::SGDOptions(0.1)
                               .momentum(given.momentum)
                               .weight_decay(given.weight_decay)
                               .nesterov(given.nesterov);
      return [&given, &model, sgd = std::make_shared<torch::optim::SGD>(model.parameters(), options)](int64_t) {
        if (given.clip > 0) torch::nn::utils::clip_grad_norm_(model.parameters(), given.clip);
        sgd->step();
      };
    });
    CHECK(allclose(descend_with({.type = Type::Sgd,
                                 .lr = 0.1,
                                 .schedule = Schedule::Constant,
                                 .weight_decay = given.weight_decay,
                                 .clip = given.clip,
                                 .momentum = given.momentum,
                                 .nesterov = given.nesterov}),
                   expected, 0, 1e-6));
  }
}

TEST_CASE("groups have their own rate and decay, as in torch::optim, and the first that fits wins") {
  const TensorDict expected = descend([](const TensorDictModule& model) {
    const auto weights = model.named_parameters();
    std::vector<torch::optim::OptimizerParamGroup> groups;
    const auto add = [&](const char* name, double lr, double decay) {
      groups.emplace_back(std::vector{weights[name]}, std::make_unique<torch::optim::AdamWOptions>(
                                                          torch::optim::AdamWOptions(lr).weight_decay(decay)));
    };
    add("head.0.weight", 0.05, 0.01);
    add("head.0.bias", 0.05, 0);
    add("trunk.0.bias", 0.01, 2);
    add("trunk.0.weight", 0.01, 0.01);
    return [adamw = std::make_shared<torch::optim::AdamW>(groups)](int64_t) { adamw->step(); };
  });
  CHECK(allclose(descend_with({.lr = 0.01,
                               .schedule = Schedule::Constant,
                               .groups = {{.pattern = "head", .lr = 0.05}, {.pattern = "*.bias", .weight_decay = 2}}}),
                 expected, 0, 1e-6));
}

TEST_CASE_METHOD(Regression, "a frozen group does not move, and the rest learns as if it had no gradient") {
  const TensorDict start = state_dict(*make_model());
  const TensorDict end =
      trained({.steps = 20, .optimizer = {.clip = 0.01, .groups = {{.pattern = "trunk", .frozen = true}}}});
  CHECK(equal(end.get_tensordict("trunk"), start.get_tensordict("trunk")));
  CHECK_FALSE(equal(end.get_tensordict("head"), start.get_tensordict("head")));

  const ModulePtr model = make_model();
  for (const char* name : {"trunk.0.weight", "trunk.0.bias"}) model->named_parameters()[name].set_requires_grad(false);
  Trainer(model, loss, make_data(rows), {.steps = 20, .optimizer = {.clip = 0.01}}).run();
  CHECK(equal(state_dict(*model), end));
}

TEST_CASE("a shared weight is found by any of its names, and state keeps its positions") {
  const ModulePtr layer = std::make_shared<Mlp>("x", "x", MlpOptions{.in_features = 2, .out_features = 2});
  const SequentialTensorDict model({{"a", layer}, {"b", std::make_shared<SequentialTensorDict>(layer)}});
  const Optimizer optimizer(model, {.groups = {{.pattern = "b.0.0.weight", .frozen = true}}});
  REQUIRE(optimizer.parameters().size() == 1);
  CHECK(optimizer.parameters()[0].is_same(layer->parameters()[1]));
  CHECK(optimizer.state().keys() == Keys{"1"});
}

TEST_CASE("bad options of an optimizer are refused by name") {
  const ModulePtr model = Regression::make_model();
  const auto make = [&](const OptimizerOptions& options) { return Optimizer(*model, options); };
  CHECK_ERROR(ConfigError, "optimizer.lr: must be at least 0", make({.lr = -1}));
  CHECK_ERROR(ConfigError, "optimizer.lr", make({.lr = NAN}));
  CHECK_ERROR(ConfigError, "optimizer.betas", make({.beta2 = 1}));
  CHECK_ERROR(ConfigError, "optimizer.momentum: only the types sgd and muon", make({.momentum = 0.9}));
  CHECK_ERROR(ConfigError, "optimizer.nesterov", make({.type = Type::Sgd, .nesterov = true}));
  CHECK_ERROR(ConfigError, "\"trun\" matches no weight", make({.groups = {{.pattern = "trun", .frozen = true}}}));
  CHECK_ERROR(ConfigError, "put it first", make({.groups = {{.pattern = "*", .lr = 1}, {.pattern = "head", .lr = 2}}}));
  CHECK_ERROR(ConfigError, "every weight is frozen", make({.groups = {{.pattern = "*", .frozen = true}}}));
  CHECK_ERROR(ConfigError, "groups.\"head\".lr: must be at least 0", make({.groups = {{.pattern = "head", .lr = -1}}}));
}

}  // namespace tensordict::optimizer_test
