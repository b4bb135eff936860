#include <tensordict/core/ops.h>
#include <tensordict/models/modules.h>
#include <tensordict/models/network.h>
#include <tensordict/models/optimizer.h>
#include <tensordict/models/standardize.h>
#include <tensordict/nn/simd/learning.h>
#include <tensordict/nn/simd/targets.h>
#include <tensordict/nn/state.h>

#include <catch2/catch_approx.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "support/allocations.h"
#include "support/errors.h"

namespace tensordict {
namespace {

const bool kCanFuse = detail::learning_kernels() != nullptr;
const Specs kInputs{{"obs", {{5}}}, {"force", {{2}}}};
const Keys kOutputs{"loc", "scale", "value"};

/// Every step that has a fused form, after one that has none. Two steps read the trunk, and one runs twice.
ModulePtr branching_model(const std::string& activation, bool scale_from_state = true) {
  const ModulePtr model = parse_module(c10::str(R"(
type: sequential
modules:
  - {type: clamp, in_keys: [obs], low: -2, high: 2}
  - {type: standardize, in_keys: [obs]}
  - {type: standardize, in_keys: [force], out_keys: [push]}
  - {type: mlp, name: trunk, in_keys: [obs], out_keys: [h], hidden: [37], out_features: 5, activate_last: true, activation: )",
                                                activation, R"(}
  - {type: shared, module: trunk}
  - {type: continuous_actor, in_keys: [h], hidden: [16, 70], actions: 3, state_dependent_scale: )",
                                                scale_from_state ? "true" : "false", R"(}
  - {type: value_head, in_keys: [h, push], hidden: [9], activation: tanh}
)"),
                                       kInputs);
  observe(model, TensorDict({{"obs", at::randn({50, 5}) * 2 + 1}, {"force", at::randn({50, 2}) * 3}}, {50}));
  return model;
}

TensorDict random_batch(int64_t rows) {
  return TensorDict({{"obs", at::randn({rows, 5})}, {"force", at::randn({2, rows}).t()}}, {rows});
}

at::Tensor tensor_of(std::span<const float> values) {
  return at::tensor(at::ArrayRef<float>(values.data(), values.size()));
}

bool is_near(std::span<const float> values, const at::Tensor& expected) {
  return tensor_of(values).allclose(expected.flatten(), 1e-4, 2e-5);
}

void check_against_autograd(const ModulePtr& model, int64_t rows, bool fuse) {
  const TensorDict batch = random_batch(rows);
  const ModulePtr plain = model->deep_copy();
  const at::Tensor force = batch.get("force").clone().requires_grad_();
  const TensorDict outputs = plain->forward(batch.copy().set("force", force));
  const TensorDict weights = outputs.select(kOutputs).apply([](const at::Tensor& x) { return at::randn(x.sizes()); });
  at::Tensor loss = at::zeros({});
  for (const Key& key : kOutputs) loss = loss + (outputs.get(key) * weights.get(key)).sum();
  loss.backward();

  Network network(model, kOutputs, {.input = "force", .fuse = fuse});
  const auto go_forward = [&] {
    network.forward(batch);
    CHECK(network.is_fused() == (fuse && kCanFuse));
    for (std::size_t i = 0; i < kOutputs.size(); ++i) {
      CHECK(is_near(network.output(i), outputs.get(kOutputs[i])));
      std::copy_n(weights.get(kOutputs[i]).const_data_ptr<float>(), network.gradient(i).size(),
                  network.gradient(i).begin());
    }
  };
  model->zero_grad();
  go_forward();
  CHECK(is_near(network.backward_to_input(), force.grad()));
  CHECK_FALSE(model->parameters()[0].grad().defined());
  // Gradients add up.
  for (int time = 0; time < 2; ++time) {
    go_forward();
    network.backward();
  }
  for (const auto& item : plain->named_parameters()) {
    INFO(item.key());
    CHECK(model->named_parameters()[item.key()].grad().allclose(2 * item->grad(), 1e-3, 1e-4));
  }
}

}  // namespace

TEST_CASE("a network gives autograd's outputs and gradients, fused or not") {
  at::manual_seed(0);
  for (const char* name : {"relu", "leaky_relu", "elu", "gelu", "silu", "tanh", "sigmoid", "softplus", "identity"}) {
    INFO(name);
    detail::for_each_simd_target([&](const char* target) {
      INFO(target);
      check_against_autograd(branching_model(name), 33, true);
    });
  }
  for (const bool fuse : {true, false}) {
    for (const int64_t rows : {1, 100}) check_against_autograd(branching_model("relu", false), rows, fuse);
  }
}

TEST_CASE("a network follows its module's weights and statistics, and a target only when told") {
  const bool fuse = GENERATE(true, false);
  const ModulePtr model = branching_model("tanh");
  const TensorDict batch = random_batch(7);
  const auto value_of = [&](const ModulePtr& module) { return module->forward(batch.copy()).get("value"); };
  Network network(model, {"value"}, {.fuse = fuse});
  TargetNetwork target(model, {"value"}, {.fuse = fuse});
  network.predict(batch);
  target.predict(batch);

  observe(model, random_batch(20));
  const ModulePtr lagging = model->deep_copy();
  for (const at::Tensor& weight : model->parameters()) weight.detach().mul_(1.5);
  const TensorDict weights = state_dict(*model).clone();
  for (const double share : {0.0, 0.25, 1.0}) {
    target.follow(share);
    for (const auto& item : lagging->named_parameters())
      item->detach().lerp_(model->named_parameters()[item.key()].detach(), share);
    network.predict(batch);
    target.predict(batch);
    CHECK(is_near(network.output(), value_of(model)));
    CHECK(is_near(target.output(), value_of(lagging)));
  }
  CHECK(equal(state_dict(*model), weights));
}

TEST_CASE("what cannot be fused runs through autograd") {
  struct Doubled : Mlp {
    using Mlp::Mlp;
    void compute(TensorDict& td) override {
      Mlp::compute(td);
      td.set("y", td.get("y") * 2);
    }
  };
  const MlpOptions options{.in_features = 5, .hidden = {4}, .out_features = 2};
  const auto check_unfused = [](const ModulePtr& module, const at::Tensor& x) {
    Network network(module, {"y"});
    const TensorDict batch({{"x", x}}, {3});
    network.forward(batch);
    CHECK_FALSE(network.is_fused());
    CHECK(is_near(network.output(), module->forward(batch.copy()).get("y").to(at::kFloat)));
  };
  check_unfused(std::make_shared<Doubled>("x", "y", options), at::randn({3, 5}));
  const auto mlp = std::make_shared<Mlp>("x", "y", options);
  check_unfused(mlp, at::randn({3, 2, 5}));
  CHECK_THROWS_AS(Network(mlp, {"y"}).forward(TensorDict({{"x", at::randn({3, 4})}}, {3})), ShapeError);
  mlp->to(at::kDouble);
  check_unfused(mlp, at::randn({3, 5}, at::kDouble));
}

TEST_CASE("a network refuses calls that are out of order") {
  const ModulePtr model = branching_model("relu");
  CHECK_THROWS_AS(Network(model, {"valeu"}), KeyError);
  Network network(model, {"value"});
  CHECK_THROWS_AS(network.output(), Error);
  network.predict(random_batch(2));
  CHECK_THROWS_AS(network.gradient(), Error);
  CHECK_THROWS_AS(network.output(1), IndexError);
  network.forward(random_batch(2));
  CHECK_THROWS_AS(network.backward_to_input(), ConfigError);
  network.backward();
  CHECK_THROWS_AS(network.backward(), Error);
}

TEST_CASE("a fused update allocates nothing, spares a gradient that is kept, and tells autograd") {
  if (!kCanFuse) SKIP("this build has no Highway");
  const auto mlp =
      std::make_shared<Mlp>("obs", "y", MlpOptions{.in_features = 5, .hidden = {20, 20}, .out_features = 2});
  Network network(mlp, {"y"});
  TargetNetwork target(mlp, {"y"});
  Optimizer optimizer(*mlp, {.clip = 1});
  const TrainStep step(0, 10);
  const TensorDict batch = random_batch(16);
  const auto update = [&] {
    target.predict(batch);
    network.forward(batch);
    std::ranges::copy(network.output(), network.gradient().begin());
    optimizer.zero_grad();
    network.backward();
    optimizer.update(step);
    target.follow(0.1);
  };
  update();
  const int64_t before = testing::allocations().calls;
  update();
  CHECK(testing::allocations().calls == before);

  const at::Tensor kept = mlp->parameters()[0].grad().detach();
  const at::Tensor then = kept.clone();
  const at::Tensor stale = mlp->forward(batch.copy()).get("y").sum();
  update();
  CHECK(kept.equal(then));
  CHECK_THROWS_WITH(stale.backward(), Catch::Matchers::ContainsSubstring("modified by an inplace operation"));
}

TEST_CASE("an optimizer's update is its step, up to rounding") {
  const OptimizerOptions options{.lr = 0.05,
                                 .weight_decay = 0.3,
                                 .clip = 20,
                                 .eps = 1e-3,
                                 .groups = {{.pattern = "trunk.0", .frozen = true}, {.pattern = "*.bias", .lr = 0.2}}};
  const ModulePtr quick = branching_model("relu");
  const ModulePtr plain = quick->deep_copy();
  Optimizer updating(*quick, options);
  Optimizer stepping(*plain, options);
  for (int64_t index = 0; index < 6; ++index) {
    const TrainStep step(index, 6);
    updating.zero_grad();
    stepping.zero_grad();
    // One weight at a time has no gradient, and only the later steps are clipped.
    for (std::size_t i = 0; i < updating.parameters().size(); ++i) {
      if (std::cmp_equal(i, index)) continue;
      updating.parameters()[i].mutable_grad() =
          at::randn_like(updating.parameters()[i]) * (0.2 * static_cast<double>(index));
      stepping.parameters()[i].mutable_grad() = updating.parameters()[i].grad().clone();
    }
    CHECK(updating.update(step) == Catch::Approx(stepping.step(step).at("grad_norm")));
  }
  CHECK(allclose(state_dict(*quick), state_dict(*plain), 1e-4, 1e-6));
  CHECK(allclose(updating.state(), stepping.state(), 1e-4, 1e-6));
}

}  // namespace tensordict
