#include <tensordict/core/io/files.h>
#include <tensordict/models/model.h>
#include <tensordict/models/runs.h>

#include <c10/util/ScopeExit.h>
#include <catch2/catch_approx.hpp>

#include <thread>

#include "models/training.h"

namespace tensordict::trainer_test {

using Catch::Approx;
using Catch::Matchers::ContainsSubstring;
using testing::Regression;
using testing::until;
namespace fs = std::filesystem;

namespace {

/// Counts its steps in its one weight, and is scored by a list.
class Scripted : public Algorithm {
 public:
  explicit Scripted(std::vector<double> scores)
      : Algorithm(make_module(std::make_shared<Linear>(1, 1, false), {"x"}, {"y"})), scores_(std::move(scores)) {
    weight().zero_();
  }

  at::Tensor weight() const { return model()->parameters()[0].detach(); }
  Metrics step(TrainStep& /*step*/) override { return {{"count", weight().add_(1).item<double>()}}; }
  Metrics evaluate() override { return {{"distance", scores_.at(weight().item<int64_t>())}}; }

 private:
  std::vector<double> scores_;
};

/// Fails at one call of `sample`.
class Failing : public DataSource {
 public:
  Failing(std::shared_ptr<DataSource> inner, int calls) : inner_(std::move(inner)), calls_(calls) {}
  Specs specs() const override { return inner_->specs(); }
  std::string fingerprint() const override { return inner_->fingerprint(); }
  TensorDict sample(int64_t batch_size, at::Generator& generator) override {
    if (--calls_ == 0) throw std::runtime_error("the sensor is gone");
    return inner_->sample(batch_size, generator);
  }

 private:
  std::shared_ptr<DataSource> inner_;
  int calls_;
};

}  // namespace

TEST_CASE_METHOD(Regression, "accumulating 4 batches of 16 equals one of 64") {
  const OptimizerOptions sgd{.type = OptimizerOptions::Type::Sgd, .lr = 0.1};
  const ModulePtr error = std::make_shared<MaeLoss>("guess", "y", LossOptions{.out_key = "mae"});
  Trainer whole = trainer({.steps = 20, .batch_size = 64, .optimizer = sgd, .metrics = {error}});
  Trainer parts = trainer({.steps = 20, .batch_size = 16, .accumulate = 4, .optimizer = sgd, .metrics = {error}});
  const Metrics expected = whole.run();
  const Metrics got = parts.run();
  for (const char* name : {"loss", "mae", "grad_norm", "val_loss"})
    CHECK(got.at(name) == Approx(expected.at(name)).epsilon(1e-4));
  CHECK(allclose(state_dict(*parts.model()), state_dict(*whole.model()), 0, 1e-6));
  CHECK_FALSE(
      allclose(trained({.steps = 20, .batch_size = 16, .optimizer = sgd}), state_dict(*whole.model()), 0, 1e-3));
}

TEST_CASE_METHOD(Regression, "terms and metrics are logged and plotted under their names, with their true means") {
  loss = std::make_shared<WeightedSumLoss>(
      std::vector<WeightedSumLoss::Term>{{"fit", loss}, {"lr", std::make_shared<MeanLoss>("h"), 0.25}});
  const ModulePtr error =
      make_module([](const at::Tensor& a, const at::Tensor& b) { return (a - b).abs(); }, {"guess", "y"}, {"a<b"});
  Trainer run = trainer({.steps = 3, .batch_size = 4, .metrics = {error}, .out = dir / "run"});
  const Metrics last = run.run();
  CHECK(last.at("loss") == Approx(last.at("fit") + 0.25 * last.at("lr_2")));
  CHECK(last.at("lr") == Approx(1e-4));

  const TensorDict held_out = run.model()->forward(rows.index({at::indexing::Slice(90)}));
  const at::Tensor gap = held_out.get("guess") - held_out.get("y");
  CHECK(last.at("val_fit") == Approx(gap.square().mean().item<double>()));
  CHECK(last.at("val_a<b") == Approx(gap.abs().mean().item<double>()));
  const RunRecord record = read_run(dir / "run");
  CHECK(record.history.at("a<b").size() == 3);
  CHECK(record.summary.at("val_fit") == last.at("val_fit"));
  CHECK_THAT(testing::read_text(dir / "run/loss.svg"), ContainsSubstring(">fit<") && ContainsSubstring(">a&#60;b<"));
}

TEST_CASE_METHOD(Regression, "mistakes are refused by name before the first step, and write nothing") {
  const auto make = [&](TrainOptions options) {
    options.out = dir / "run";
    return trainer(options);
  };
  CHECK_ERROR(ConfigError, "train.steps: must be at least 1", make({.steps = 0}));
  CHECK_ERROR(ConfigError, "train.accumulate", make({.accumulate = int64_t{1} << 60}));
  CHECK_ERROR(ConfigError, "train.patience", make({.eval_every = 0, .patience = 2}));
  CHECK_ERROR(ConfigError, "did you mean \"val_loss\"", make({.keep_best = true, .monitor = "val_los"}));
  CHECK_ERROR(ConfigError, "the metric \"mae\" reads \"gues\"",
              make({.metrics = {std::make_shared<MaeLoss>("gues", "y", LossOptions{.out_key = "mae"})}}));
  CHECK_ERROR(ConfigError, "the name \"loss\" is taken", make({.metrics = {std::make_shared<MaeLoss>("guess", "y")}}));
  CHECK_ERROR(IoError, "has no checkpoint", make({.extend = 1}));
  CHECK_ERROR(ConfigError, "needs a run folder", trainer({.resume = true}));
  CHECK_ERROR(ConfigError, "the data is null", Trainer(make_model(), loss, nullptr, {}));
  CHECK_ERROR(ConfigError, "at least one row", make_data(TensorDict({{"x", at::ones({3})}}, {})));
  loss = std::make_shared<MseLoss>("guess", "z");
  CHECK_ERROR(ConfigError, "the loss reads \"z\"", make({}));
  CHECK_FALSE(fs::exists(dir / "run"));
}

TEST_CASE_METHOD(Regression, "training leaves the caller's random numbers alone, and ends in evaluation mode") {
  Trainer run = trainer({.steps = 2});
  at::manual_seed(5);
  const at::Tensor expected = at::rand({3});
  at::manual_seed(5);
  run.run();
  CHECK(at::rand({3}).equal(expected));
  CHECK_FALSE(run.model()->is_training());
  CHECK_ERROR(ConfigError, "has finished", run.step());
}

TEST_CASE_METHOD(Regression, "a stopped run resumes exactly, but not with other options, data or a second trainer") {
  TrainOptions options{.steps = 30,
                       .optimizer = {.type = OptimizerOptions::Type::Sgd, .lr = 0.05, .momentum = 0.9},
                       .out = dir / "run",
                       .resume = true};
  Trainer first = trainer(options);
  first.step();
  CHECK_ERROR(IoError, "in use", trainer(options));
  first.run(until(10));
  Trainer second = trainer(options);
  CHECK(second.steps_done() == 10);
  second.run();
  CHECK(equal(state_dict(*second.model()), trained({.steps = 30, .optimizer = options.optimizer})));
  CHECK(equal(read_weights(dir / "run"), state_dict(*second.model())));
  CHECK_ERROR(IoError, "another trainer has saved", first.step());
  CHECK_ERROR(ConfigError, "trained from C++", open_model(dir / "run"));

  CHECK_ERROR(ConfigError, "not what the run was trained on",
              Trainer(make_model(), loss, make_data(rows, {0.2}), options));
  options.optimizer.momentum = 0.8;
  CHECK_ERROR(ConfigError, "optimizer.momentum was 0.9 and is now 0.8", trainer(options));
}

TEST_CASE("patience ends a run, and the best weights are kept, with or without a break") {
  const std::vector<double> scores{9, 5, 3, 4, NAN, 3, 1, 1, 1};
  const testing::TempDir dir;
  for (const int64_t pause : {0, 1, 3}) {
    TrainOptions options{
        .steps = 8, .eval_every = 1, .patience = 3, .keep_best = true, .monitor = "distance", .maximize = false};
    if (pause > 0) {
      options.out = dir / std::to_string(pause);
      options.resume = true;
      Trainer(std::make_shared<Scripted>(scores), options).run(until(pause));
    }
    for (int time = 0; time < 2; ++time) {
      const auto algorithm = std::make_shared<Scripted>(scores);
      Trainer trainer(algorithm, options);
      CHECK(trainer.run().at("distance") == 3);
      CHECK(trainer.steps_done() == 5);
      CHECK(trainer.summary().at("best_step") == 2);
      CHECK(algorithm->weight().item<int>() == 2);
    }
  }
  CHECK(read_weights(dir / "3").get("weight").item<int>() == 2);
  CHECK(read_weights(dir / "3/checkpoint.safetensors").get("weight").item<int>() == 5);

  Trainer highest(std::make_shared<Scripted>(scores),
                  {.steps = 8, .eval_every = 2, .keep_best = true, .monitor = "distance", .maximize = true});
  CHECK(highest.run().at("distance") == 3);
  CHECK(highest.steps_done() == 8);
}

TEST_CASE_METHOD(Regression, "an extended run goes on as a longer one at a constant rate does, also across a break") {
  TrainOptions options{
      .steps = 10, .optimizer = {.schedule = OptimizerOptions::Schedule::Constant}, .out = dir / "run"};
  trainer(options).run();
  options.extend = 15;
  trainer(options).run(until(14));
  CHECK_FALSE(read_run(dir / "run").finished);
  options.resume = true;
  trainer(options).run(until(20));
  options.extend = 0;
  CHECK(equal(trained(options), trained({.steps = 25, .optimizer = options.optimizer})));
  CHECK(read_run(dir / "run").summary.at("steps") == 25);
}

TEST_CASE_METHOD(Regression, "no error in a callback, a step, an evaluation or a plot loses a finished step") {
  std::string warnings;
  const TrainOptions options{
      .steps = 20, .out = dir / "run", .resume = true, .warn = [&](const std::string& text) { warnings += text; }};
  const auto saved_steps = [&] { return trainer(options).steps_done(); };

  CHECK_ERROR(std::logic_error, "mine", trainer(options).run([](int64_t step, const Metrics&) {
    return step < 4 ? true : throw std::logic_error("mine");
  }));
  CHECK(saved_steps() == 4);
  CHECK_ERROR(std::runtime_error, "sensor",
              Trainer(make_model(), loss, std::make_shared<Failing>(make_data(rows), 4), options).run());
  CHECK(saved_steps() == 7);

  fs::remove(dir / "run/loss.svg");
  dir.write("run/loss.svg/in the way", "");
  trainer(options).run(until(12));
  CHECK_THAT(warnings, ContainsSubstring("The plot was not drawn"));
  CHECK(saved_steps() == 12);

  TrainOptions judged = options;
  judged.metrics = {
      make_module([](const at::Tensor& x) { return x.size(0) == 64 ? x : x.view({-1, 7}); }, {"x"}, {"odd"})};
  CHECK_ERROR(ConfigError, "held-out row 0", trainer(judged).run());
  CHECK(saved_steps() == 20);
  CHECK_FALSE(read_run(dir / "run").finished);
  CHECK(equal(trained(options), trained({.steps = 20})));
  CHECK(read_run(dir / "run").history.at("val_loss").back().step == 20);
}

TEST_CASE_METHOD(Regression,
                 "a checkpoint that cannot be written is reported in the system's words, and can be tried again") {
  Trainer run = trainer({.steps = 6, .checkpoint_every = 3, .out = dir / "run"});
  run.step();
  {
    const auto restore = c10::make_scope_exit([] { tensordict::detail::save_fault = nullptr; });
    tensordict::detail::save_fault = [](std::string_view) { return EDQUOT; };
    CHECK_ERROR(IoError, std::generic_category().message(EDQUOT), run.run());
  }
  run.run();
  CHECK(equal(read_weights(dir / "run"), trained({.steps = 6})));
}

TEST_CASE_METHOD(Regression, "weights that have become NaN never replace a checkpoint") {
  Trainer run = trainer({.steps = 9, .checkpoint_every = 2, .out = dir / "run"});
  CHECK_ERROR(ConfigError, "became NaN", run.run([&](int64_t step, const Metrics&) {
    if (step == 3) run.model()->parameters()[0].detach().fill_(NAN);
    return step < 3;
  }));
  CHECK(read_weights(dir / "run").flatten_keys().get("trunk.0.weight").isfinite().all().item<bool>());
}

TEST_CASE_METHOD(Regression, "an extension ends where it was meant to, also short of the planned steps") {
  TrainOptions options{.steps = 50, .out = dir / "run"};
  trainer(options).run(until(10));
  options.extend = 5;
  trainer(options).run(until(12));
  options.extend = 0;
  options.resume = true;
  CHECK(trainer(options).last_step() == 15);
  trainer(options).run();
  CHECK(trainer(options).finished());
}

TEST_CASE_METHOD(Regression, "groups in another order are another run") {
  TrainOptions options{
      .steps = 5, .optimizer = {.groups = {{"*.bias", 0.1}, {"trunk", 0}}}, .out = dir / "run", .resume = true};
  trainer(options).run(until(2));
  std::ranges::reverse(options.optimizer.groups);
  CHECK_ERROR(ConfigError, "optimizer.groups was *.bias then trunk", trainer(options));
}

TEST_CASE("a monitor whose direction is not known is refused") {
  const auto algorithm = std::make_shared<Scripted>(std::vector<double>{1});
  CHECK_ERROR(ConfigError, "train.maximize", Trainer(algorithm, {.keep_best = true, .monitor = "distance"}));
}

TEST_CASE_METHOD(Regression, "weights that ruin every held-out row are not blamed on one, nor saved") {
  Trainer run = trainer({.steps = 9, .eval_every = 2, .out = dir / "run"});
  run.run(until(3));
  run.model()->parameters().back().detach().fill_(1e30);
  CHECK_ERROR(ConfigError, "the validation loss became infinite", run.evaluate());
  CHECK_ERROR(ConfigError, "lower optimizer.lr", run.run());
  CHECK(read_weights(dir / "run").flatten_keys().get("head.0.bias").item<double>() < 1);
}

TEST_CASE_METHOD(Regression, "checkpoints also come by the clock, each minute unless told otherwise") {
  CHECK(TrainOptions().checkpoint_seconds == 60);
  for (const double seconds : {0.0, 0.001}) {
    const fs::path out = dir / std::to_string(seconds);
    Trainer run = trainer({.checkpoint_seconds = seconds, .out = out});
    run.step();
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
    run.step();
    CHECK(fs::exists(out / "checkpoint.safetensors") == (seconds > 0));
  }
}

}  // namespace tensordict::trainer_test
