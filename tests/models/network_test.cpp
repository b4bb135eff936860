#include <tensordict/core/ops.h>
#include <tensordict/models/fitted.h>
#include <tensordict/models/modules.h>
#include <tensordict/models/network.h>
#include <tensordict/models/train/optimizer.h>
#include <tensordict/nn/accelerate.h>
#include <tensordict/nn/state.h>

#include <catch2/catch_approx.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "support/errors.h"

namespace tensordict::network_test {
namespace {

/// Its trunk runs twice.
ModulePtr branching_model() {
  return parse_module(R"(
type: sequential
modules:
  - {type: standardize, in_keys: [obs]}
  - {type: mlp, name: trunk, in_keys: [obs], hidden: [37], out_features: 5, activate_last: true}
  - {type: shared, module: trunk}
  - {type: dropout, in_keys: [obs], p: 0.5}
  - {type: value_head, in_keys: [obs], hidden: [9], activation: tanh}
)",
                      {{"obs", {{5}}}});
}

TensorDict random_batch(int64_t rows) { return TensorDict({{"obs", at::randn({rows, 5}) * 2 + 1}}, {rows}); }

}  // namespace

TEST_CASE("a target follows its module's statistics at once, and its weights only when told") {
  const ModulePtr model = branching_model();
  const ModulePtr fast = accelerate(model);
  const TensorDict batch = random_batch(7);
  TargetNetwork target(model, /*accelerated=*/GENERATE(true, false));
  target.forward(batch);

  observe(model, random_batch(20));
  const ModulePtr lagging = model->deep_copy();
  lagging->eval();
  for (const at::Tensor& weight : model->parameters()) weight.detach().mul_(1.5);
  const ModulePtr leading = model->deep_copy();
  leading->eval();
  const auto value_of = [&](const ModulePtr& module) { return module->forward(batch.copy()).get("value"); };
  for (const double share : {0.0, 0.25, 0.5, 1.0}) {
    target.follow(share);
    for (const auto& item : lagging->named_parameters())
      item->detach().lerp_(model->named_parameters()[item.key()].detach(), share);
    CHECK(target.forward(batch).get("value").allclose(value_of(lagging), 1e-4, 2e-5));
    CHECK(model->is_training());
    model->eval();
    CHECK(value_of(fast).allclose(value_of(leading), 1e-4, 2e-5));
    model->train();
  }
  CHECK(equal(state_dict(*model), state_dict(*leading)));
}

TEST_CASE("a target leaves its module's graph and weights whole, also when it throws") {
  const ModulePtr model = branching_model();
  TargetNetwork target(model);
  for (const at::Tensor& weight : model->parameters()) weight.detach().mul_(2);
  const TensorDict weights = state_dict(*model).clone();
  const at::Tensor pending = model->forward(random_batch(3)).get("value").sum();
  CHECK_FALSE(target.forward(random_batch(3)).get("value").requires_grad());
  CHECK_THROWS_AS(target.forward(TensorDict({{"obs", at::zeros({3, 4})}}, {3})), ShapeError);
  target.follow(0.5);
  CHECK(equal(state_dict(*model), weights));
  pending.backward();
  CHECK(model->parameters()[0].grad().defined());
}

TEST_CASE("an optimizer's update is its step, up to rounding") {
  const OptimizerOptions options{.lr = 0.05,
                                 .weight_decay = 0.3,
                                 .clip = 20,
                                 .eps = 1e-3,
                                 .groups = {{.pattern = "trunk.0", .frozen = true}, {.pattern = "*.bias", .lr = 0.2}}};
  const ModulePtr quick = branching_model();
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

}  // namespace tensordict::network_test
