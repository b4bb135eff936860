// Training gives the same with and without `accelerate`, and the shortcuts of a step change no result.

#include <tensordict/models/data/held_out.h>
#include <tensordict/models/profile.h>

#include <ATen/CPUGeneratorImpl.h>
#include <catch2/catch_approx.hpp>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>

#include "models/training.h"

namespace tensordict::accelerated_training_test {

using Catch::Approx;
using testing::Regression;
using testing::until;

namespace {

/// Promises nothing. Its last layer starts at zero, so that the others' first gradients are exactly 0.
class OwnNetwork : public TensorDictModule {
 public:
  OwnNetwork() : TensorDictModule({"x"}, {"guess"}) { last_->weight.detach().zero_(); }

 private:
  void compute(TensorDict& td) override {
    td.set("guess", last_(at::dropout(norm_(first_(td.get("x"))).tanh(), 0.1, is_training())));
  }
  torch::nn::Linear first_ = register_module("first", torch::nn::Linear(torch::nn::LinearOptions(3, 8).bias(false)));
  torch::nn::BatchNorm1d norm_ = register_module("norm", torch::nn::BatchNorm1d(8));
  torch::nn::Linear last_ = register_module("last", torch::nn::Linear(8, 1));
};

ModulePtr own_network() {
  at::manual_seed(0);
  return std::make_shared<OwnNetwork>();
}

}  // namespace

TEST_CASE_METHOD(Regression, "accelerated training logs and learns what eager training does") {
  rows.set("counts", at::arange(100) % 3 > 0);
  loss = std::make_shared<WeightedSumLoss>(std::vector<WeightedSumLoss::Term>{
      {"fit", std::make_shared<MseLoss>("guess", "y", LossOptions{.mask = "counts"})},
      {"size", std::make_shared<MeanLoss>("guess"), 0.1}});
  const ModulePtr error = std::make_shared<MaeLoss>("guess", "y", LossOptions{.out_key = "mae"});
  const OptimizerOptions sgd{.type = OptimizerType::Sgd, .lr = 0.05, .clip = 1, .momentum = 0.5};
  OptimizerOptions frozen = sgd;
  frozen.groups = {{.pattern = "first", .frozen = true}};
  for (TrainOptions options : {TrainOptions{},
                               {.batch_size = 7, .accumulate = 3, .optimizer = sgd},
                               {.optimizer = frozen},
                               {.optimizer = sgd, .bfloat16 = true}}) {
    CAPTURE(options.accumulate, options.bfloat16, options.optimizer.groups.size());
    options.steps = 12;
    options.eval_every = 5;
    options.metrics = {error};
    Trainer fast(own_network(), loss, make_data(rows), options);
    options.accelerate = false;
    Trainer plain(own_network(), loss, make_data(rows), options);
    const double tolerance = options.bfloat16 ? 2e-2 : 1e-4;
    while (!plain.finished()) {
      const Metrics got = fast.step();
      for (const auto& [name, value] : plain.step()) {
        INFO(name);
        if (name != "step_ms") CHECK(got.at(name) == Approx(value).margin(tolerance));
      }
    }
    CHECK(allclose(state_dict(*fast.model()), state_dict(*plain.model()), 0, tolerance));
    CHECK(std::ranges::all_of(fast.model()->parameters(),
                              [](const at::Tensor& weight) { return weight.requires_grad(); }));
  }
}

TEST_CASE_METHOD(Regression, "an accelerated run resumes bit for bit from every step, and may go on eagerly") {
  TrainOptions options{.steps = 8, .batch_size = 16, .accumulate = 2};
  Trainer whole(own_network(), loss, make_data(rows), options);
  whole.run();
  options.resume = true;
  for (int64_t pause = 1; pause < options.steps; ++pause) {
    options.out = dir / std::to_string(pause);
    options.accelerate = true;
    Trainer(own_network(), loss, make_data(rows), options).run(until(pause));
    options.accelerate = pause != 4;
    Trainer rest(own_network(), loss, make_data(rows), options);
    rest.run();
    CAPTURE(pause);
    CHECK(allclose(state_dict(*rest.model()), state_dict(*whole.model()), 0, options.accelerate ? 0 : 1e-4));
  }
}

TEST_CASE("a gradient that is zeroed in place counts as none unless a step writes it") {
  const at::Tensor used = at::ones({2, 2}).requires_grad_();
  const at::Tensor unused = at::ones({2, 2}).requires_grad_();
  Optimizer optimizer(Optimizer::Weights{{"used", used}, {"unused", unused}}, {.lr = 0.1});
  (used + unused).sum().backward();
  optimizer.step(0, 10);
  const TensorDict before({{"used", used.detach().clone()}, {"unused", unused.detach().clone()}}, {});
  const void* const memory = used.grad().const_data_ptr();
  optimizer.zero_grad();
  (0 * used).sum().backward();
  optimizer.step(1, 10);
  CHECK(used.grad().const_data_ptr() == memory);
  CHECK(used.lt(before.get("used")).all().item<bool>());
  CHECK(unused.equal(before.get("unused")));

  // One that the caller holds is left alone.
  used.sum().backward();
  const at::Tensor held = used.grad().view({4});
  optimizer.zero_grad();
  CHECK(held.equal(at::ones({4})));
}

TEST_CASE("rows are drawn as LibTorch draws them") {
  for (const int64_t size : {1L, 7L, 100'000L, (1L << 28) - 1, 1L << 28, 1L << 40}) {
    at::Generator ours = at::detail::createCPUGenerator(size);
    at::Generator theirs = ours.clone();
    CHECK(tensordict::detail::draw_rows(size, 700, ours).equal(at::randint(size, {700}, theirs, at::kLong)));
    CHECK(at::rand({3}, ours).equal(at::rand({3}, theirs)));
  }
}

TEST_CASE_METHOD(Regression, "a run says once what stays eager, and a profile shows that beside the plan's kernels") {
  const ModulePtr reads =
      make_module([](const at::Tensor& x) { return x.sum().item<float>() > 0 ? x : -x; }, {"x"}, {"x"});
  const auto model = std::make_shared<SequentialTensorDict>(
      std::vector<SequentialTensorDict::Step>{{"flip", reads}, {"net", make_model()}});
  std::vector<std::string> warnings;
  const TrainOptions options{.steps = 20, .warn = [&](const std::string& text) { warnings.push_back(text); }};
  trainer(options).run();
  CHECK(warnings.empty());
  Trainer(model, loss, make_data(rows), options).run();
  REQUIRE(warnings.size() == 1);
  CHECK_THAT(warnings[0], Catch::Matchers::ContainsSubstring("model.flip"));

  const Profile found = profile(*make_supervised(model, loss, make_data(rows), {}), {.repeats = 4});
  REQUIRE(found.steps.has_value());
  CHECK(found.steps->samples == 4);
  CHECK_THAT(to_table(found), Catch::Matchers::ContainsSubstring("Stayed eager:\n    step \"model.flip\""));
  // The head's product, of 64 rows by 8 weights.
  CHECK(std::ranges::any_of(found.steps->kernels, [](const Profile::Kernel& kernel) {
    return kernel.where.starts_with("step \"model.net.head") && kernel.calls == 1 && kernel.flops >= 2 * 64 * 8;
  }));
}

}  // namespace tensordict::accelerated_training_test
