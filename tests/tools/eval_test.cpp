// The commands that work on finished runs: eval, compare and train --extend.

#include <tensordict/core/ops.h>
#include <tensordict/models/model.h>
#include <tensordict/models/train.h>

#include <catch2/catch_approx.hpp>

#include "support/errors.h"
#include "tools/training.h"

namespace tensordict::testing::eval_test {

using Catch::Approx;
using Catch::Matchers::ContainsSubstring;
using Json = nlohmann::json;
using Strings = std::vector<std::string>;
namespace fs = std::filesystem;

namespace {

struct TrainedClassifier {
  TrainedClassifier() { REQUIRE(cli({"train", config, "--out", run}).status == 0); }

  TempDir dir;
  std::string config = write_classifier(dir);
  fs::path run = dir / "run";
};

Json eval_json(Strings arguments) {
  arguments.insert(arguments.begin(), {"eval", "--json"});
  const CliResult result = cli(arguments);
  INFO(result.err);
  REQUIRE(result.status == 0);
  return Json::parse(result.out);
}

double mean_cross_entropy(const fs::path& run, const TensorDict& rows) {
  return at::cross_entropy_loss(load_pipeline(run)->forward(rows.clone()).get("logits"), rows.get("label"))
      .item<double>();
}

/// Moves its model's bias towards a target that a section of its own gives.
class Pull : public Algorithm {
 public:
  explicit Pull(const AlgorithmConfig& config)
      : Algorithm(config.model({{"x", {{1}}}})),
        target_(config.root().child("goal").get<double>("at")),
        rate_(config.get<double>("rate", 0.5)) {}

  Metrics step(TrainStep& /*step*/) override {
    bias().add_(rate_ * (target_ - bias()));
    return {};
  }
  Metrics evaluate() override { return {{"gap", std::abs(target_ - bias().item<double>())}}; }

 private:
  at::Tensor bias() const { return model()->parameters()[1].detach(); }

  double target_;
  double rate_;
};

}  // namespace

TEST_CASE_METHOD(TrainedClassifier, "eval repeats a run's last evaluation, from every form of it") {
  const Json summary = read_summary(run);
  fs::copy(run / "checkpoint.safetensors", dir / "model.ckpt");
  fs::copy(dir / "rows.safetensors", dir / "moved.safetensors");
  for (const Strings& arguments : {Strings{run},
                                   {dir / "model.ckpt"},
                                   {config, "--weights", run},
                                   {run, "data.path=" + (dir / "moved.safetensors").string()}}) {
    Json wanted{{"rows", 40}};
    for (const char* name : {"val_loss", "accuracy", "balanced_accuracy", "majority", "recall_0", "recall_1"}) {
      wanted[name] = summary[name];
    }
    CHECK(eval_json(arguments) == wanted);
  }
  CHECK_THAT(cli({"eval", run}).out, Catch::Matchers::StartsWith("40 rows: validation loss 0."));
}

TEST_CASE_METHOD(TrainedClassifier, "eval scores every row of a test file, with metrics that are added afterwards") {
  const TensorDict test({{"x", at::randn({37, 2})}, {"label", at::randint(2, {37}, at::kLong)}}, {37});
  save(test, dir / "test.safetensors");
  const Json result = eval_json({run, "data.path=" + (dir / "test.safetensors").string(),
                                 "train.metrics=[{type: mean, name: size, in_keys: [x]}]"});
  CHECK(result["rows"] == 37);
  CHECK(result["val_loss"].get<double>() == Approx(mean_cross_entropy(run, test)));
  CHECK(result["val_size"].get<double>() == Approx(test.get("x").mean().item<double>()).margin(1e-6));
  CHECK(eval_json({run, "data.validation=1"})["val_loss"].get<double>() ==
        Approx(mean_cross_entropy(run, load(dir / "rows.safetensors"))));

  CHECK_THAT(cli({"eval", run, "data.validation=0"}).err, ContainsSubstring("nothing to evaluate"));
  save(test.exclude({"x"}), dir / "test.safetensors");
  CHECK_THAT(cli({"eval", run, "data.path=" + (dir / "test.safetensors").string()}).err,
             ContainsSubstring("reads \"x\""));
}

TEST_CASE("eval reads a test text with the run's vocabulary") {
  const TempDir dir;
  std::string lines;
  for (int i = 0; i < 20; ++i) lines += "ab\tba\ncd\tdc\n";
  REQUIRE(cli({"train", "transformer", "data.path=" + dir.write("all.tsv", lines).string(), "data.validation=0",
               "train.steps=60", "train.batch_size=8", "train.threads=1", "optimizer.warmup_steps=10", "--out",
               dir / "run"})
              .status == 0);
  // By its own characters, this file's "c" would be the run's "a".
  const Json result = eval_json({dir / "run", "data.path=" + dir.write("test.tsv", "cd\tdc\ncd\tcd\n").string()});
  CHECK(result["rows"] == 2);
  CHECK(result["accuracy"] == 0.5);
  CHECK_THAT(cli({"eval", dir / "run", "data.path=" + dir.write("odd.tsv", "ab\tba\nxy\tyx\n").string()}).err,
             ContainsSubstring("line 2") && ContainsSubstring("\"x\""));
}

TEST_CASE_METHOD(TrainedClassifier, "--extend keeps the rate and the optimizer's state") {
  REQUIRE(cli({"train", run, "--extend", "30"}).status == 0);
  const std::vector<Json> lines = read_metrics(run);
  REQUIRE(lines.size() == 90);
  CHECK(lines[60]["lr"] == lines[59]["lr"]);
  CHECK(lines[89]["lr"] == lines[59]["lr"]);
  CHECK(lines[89]["val_loss"] < 1.1 * lines[59]["val_loss"].get<double>());
  CHECK(load(run / "checkpoint.safetensors").get({"optimizer", "0", "step"}).item<int>() == 90);
  CHECK(read_summary(run)["steps"] == 90);
  CHECK_THAT(cli({"train", config, "--resume", "--out", run}).out, ContainsSubstring("90 steps"));
  CHECK_THAT(cli({"train", run, "--resume", "train.steps=100"}).err, ContainsSubstring("use --extend"));
  CHECK(cli({"train", run, "--extend", "0"}).status == 2);
}

TEST_CASE_METHOD(TrainedClassifier, "compare shows what differs, each run's results, and one plot") {
  const fs::path other = dir / "b&c";
  REQUIRE(cli({"train", config, "optimizer.type=sgd", "optimizer.momentum=0.9", "--out", other}).status == 0);
  const std::string table = cli({"compare", run, other, "--output", dir / "both.svg"}).out;
  CHECK_THAT(table, ContainsSubstring("optimizer.momentum") && ContainsSubstring("val_loss") &&
                        !ContainsSubstring("optimizer.lr"));
  CHECK_THAT(read_text(dir / "both.svg"), ContainsSubstring("b&#38;c"));

  fs::remove(other / "summary.json");
  const Json both = Json::parse(cli({"compare", run, other, "--json", "--output", dir / "both.svg"}).out);
  CHECK(both[0]["results"] == read_summary(run));
  CHECK(both[1]["config"] == Json{{"optimizer.momentum", "0.9"}, {"optimizer.type", "sgd"}});
  CHECK(both[1]["finished"] == false);
  CHECK(both[1]["results"]["accuracy"] == read_metrics(other).back()["accuracy"]);
  CHECK_THAT(cli({"compare", run, dir.path()}).err, ContainsSubstring("not a run folder"));
  CHECK(cli({"compare", run, "--output", run / "config.yaml"}).status == 2);
}

TEST_CASE_METHOD(TrainedClassifier, "the fields of training work from a config, and check refuses their mistakes") {
  const fs::path tuned = dir / "tuned";
  REQUIRE(cli({"train", config, "train.init=" + run.string(), "optimizer.groups.trunk.frozen=true", "optimizer.lr=3",
               "optimizer.schedule=constant", "train.accumulate=2", "train.eval_every=2", "train.patience=2",
               "train.keep_best=true", "train.metrics=[{type: accuracy, name: hits, in_keys: [logits, label]}]",
               "--out", tuned})
              .status == 0);
  CHECK(equal(read_model(tuned).get_tensordict("trunk"), read_model(run).get_tensordict("trunk")));
  const Json summary = read_summary(tuned);
  CHECK(summary["steps"] == summary["best_step"].get<int>() + 4);
  CHECK(summary["val_hits"].get<double>() == Approx(summary["accuracy"].get<double>()));
  CHECK(eval_json({tuned})["val_loss"] == summary["val_loss"]);
  CHECK(summary["val_loss"] < read_metrics(tuned).back()["val_loss"]);

  for (const char* command : {"check", "train"}) {
    const auto error = [&](const std::string& change) { return cli({command, config, change}).err; };
    CHECK_THAT(error("optimizer.groups.trunc.frozen=true"), ContainsSubstring("\"trunc\" matches no weight"));
    CHECK_THAT(error("optimizer.groups.trunk.frozn=true"), ContainsSubstring("did you mean \"frozen\""));
    CHECK_THAT(error("train.metrics=[{type: mae, in_keys: [logits, lable]}]"),
               ContainsSubstring("did you mean \"label\""));
    CHECK_THAT(error("train.metrics=[{type: mean, name: lr, in_keys: [x]}]"), ContainsSubstring("\"lr\" is taken"));
    CHECK_THAT(error("train.accumulate=0"), ContainsSubstring("train.accumulate: must be at least 1"));
    CHECK_THAT(error("train.algorithm.type=supervized"), ContainsSubstring("did you mean \"supervised\""));
  }
}

TEST_CASE("a user's algorithm reads a section of its own, and gets every command") {
  Registry registry = Registry::builtin();
  registry.add<Algorithm>("pull", [](const AlgorithmConfig& config) { return std::make_shared<Pull>(config); });
  const TempDir dir;
  const std::string config = dir.write("c.yaml", R"(
goal: {at: 3}
model: {type: linear, in_keys: [x], out_keys: [y], out_features: 1}
train: {algorithm: {type: pull}, steps: ${goal.at}0}
)");
  CHECK(cli({"check", config}, registry).status == 0);
  REQUIRE(cli({"train", config, "--out", dir / "run"}, registry).err.empty());
  CHECK(read_summary(dir / "run")["gap"] < 1e-6);
  CHECK(Json::parse(cli({"eval", dir / "run", "goal.at=5", "--json"}, registry).out)["gap"].get<double>() == Approx(2));
  CHECK(open_model(dir / "run").module->parameters()[1].item<float>() == Approx(3));

  const auto error = [&](const std::string& change) { return cli({"check", config, change}, registry).err; };
  CHECK_THAT(error("goal.by=1"), ContainsSubstring("unknown field \"by\""));
  CHECK_THAT(error("gaol.at=1"), ContainsSubstring("did you mean \"goal\""));
  CHECK_THAT(error("train.algorithm.rat=1"), ContainsSubstring("did you mean \"rate\""));
  CHECK_THAT(error("loss.type=mse"), ContainsSubstring("does not use it"));
}

}  // namespace tensordict::testing::eval_test
