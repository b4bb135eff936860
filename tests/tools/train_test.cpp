#include <tensordict/core/io/files.h>
#include <tensordict/core/ops.h>
#include <tensordict/models/model.h>
#include <tensordict/nn/kernels/product.h>
#include <tensordict/nn/state.h>

#include <catch2/catch_approx.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <torch/cuda.h>

#include "tools/training.h"

namespace tensordict::testing::train_test {

using Catch::Approx;
using Catch::Matchers::ContainsSubstring;
namespace fs = std::filesystem;

namespace {

std::vector<std::string> tiny_gpt(const fs::path& text, const fs::path& run) {
  return {"train",           "configs/char_gpt.yaml", "data.path=" + text.string(), "data.context=8",
          "model.width=16",  "model.heads=2",         "model.decoder_layers=1",     "train.steps=120",
          "train.threads=1", "optimizer.lr=0.01",     "optimizer.warmup_steps=5",   "--out",
          run.string()};
}

}  // namespace

TEST_CASE("a run learns, and its folder tells the truth about it") {
  const TempDir dir;
  const fs::path run = dir / "a <run> & more";
  REQUIRE(cli({"train", write_classifier(dir), "--out", run.string()}).status == 0);

  const auto summary = read_summary(run);
  CHECK(summary["steps"] == 60);
  CHECK(summary["batch_size"] == 16);
  CHECK(summary["parameters"] == 2 * 16 + 16 + 16 * 2 + 2);
  CHECK(summary["accuracy"] >= 0.9);
  CHECK(summary["step_ms"] > 0);
  CHECK(summary["peak_rss_mb"] > 0);
  CHECK(summary["train_loss"] < read_metrics(run)[0]["loss"]);
  CHECK(read_metrics(run).size() == 60);
  CHECK(read_metrics(run)[19].contains("val_loss"));
  CHECK_THAT(read_text(run / "loss.svg"), ContainsSubstring("a &#60;run&#62; &#38; more"));

  // The last tenth of the rows is held out; 40 is not a multiple of the batch size.
  const TensorDict held_out = load(dir / "rows.safetensors").index({at::indexing::Slice(360)}).clone();
  fs::remove(dir / "rows.safetensors");
  const at::Tensor logits = load_pipeline(run)->forward(held_out).get("logits");
  CHECK(summary["val_loss"].get<double>() ==
        Approx(at::cross_entropy_loss(logits, held_out.get("label")).item<double>()));
  CHECK(summary["accuracy"].get<double>() ==
        Approx(logits.argmax(1).eq(held_out.get("label")).to(at::kDouble).mean().item<double>()));
}

TEST_CASE("the seed decides the weights, and evaluating does not") {
  const TempDir dir;
  const std::string config = write_classifier(dir);
  cli({"train", config, "--out", dir / "a"});
  cli({"train", config, "train.eval_every=7", "--out", dir / "b"});
  cli({"train", config, "train.seed=1", "--out", dir / "c"});
  CHECK(equal(read_model(dir / "a"), read_model(dir / "b")));
  CHECK_FALSE(equal(read_model(dir / "a"), read_model(dir / "c")));
}

TEST_CASE("bfloat16 training keeps float32 weights and about the same loss") {
  const TempDir dir;
  const std::string config = write_classifier(dir);
  cli({"train", config, "--out", dir / "full"});
  REQUIRE(cli({"train", config, "train.precision=bfloat16", "--out", dir / "half"}).status == 0);
  CHECK(read_model(dir / "half").get({"head", "weight"}).scalar_type() == at::kFloat);
  // The same first batch and weights give a loss that differs by bfloat16's rounding: no less, and no more.
  const double gap = std::abs(read_metrics(dir / "half")[0]["loss"].get<double>() -
                              read_metrics(dir / "full")[0]["loss"].get<double>());
  CHECK((gap > 1e-6 && gap < 1e-2));
  CHECK(read_summary(dir / "half")["val_loss"].get<double>() ==
        Approx(read_summary(dir / "full")["val_loss"].get<double>()).margin(0.02));
}

TEST_CASE("precision auto is bfloat16 only on a processor that has it") {
  const TempDir dir;
  const std::string config = write_classifier(dir);
  const auto first_loss = [&](const std::string& precision) {
    REQUIRE(cli({"train", config, "train.precision=" + precision, "--out", dir / precision}).status == 0);
    return read_metrics(dir / precision)[0]["loss"].get<double>();
  };
  CHECK(first_loss("auto") == first_loss(tensordict::detail::processor_has_bfloat16() ? "bfloat16" : "float32"));
}

TEST_CASE("train.init starts from another run's weights") {
  const TempDir dir;
  const std::string config = write_classifier(dir);
  cli({"train", config, "--out", dir / "first"});
  const std::string init = "train.init=" + (dir / "first").string();
  REQUIRE(cli({"train", config, init, "optimizer.lr=0", "train.steps=1", "--out", dir / "second"}).status == 0);
  CHECK(equal(read_model(dir / "first"), read_model(dir / "second")));
  CHECK_THAT(cli({"train", config, init, "model.modules.0.out_features=4", "--out", dir / "third"}).err,
             ContainsSubstring("trunk.weight"));
  CHECK_FALSE(fs::exists(dir / "third"));
}

TEST_CASE("train never overwrites an earlier run or other files") {
  const TempDir dir;
  const std::string config = write_classifier(dir);
  cli({"train", config, "--out", dir / "run"});
  const std::string before = read_text(dir / "run/checkpoint.safetensors");
  check_refused(cli({"train", config, "train.seed=1", "--out", dir / "run"}), "earlier run");
  CHECK(read_text(dir / "run/checkpoint.safetensors") == before);

  dir.write("mine/config.yaml", "precious");
  check_refused(cli({"train", config, "--resume", "--out", dir / "mine"}), "other files");
  CHECK(read_text(dir / "mine/config.yaml") == "precious");
}

TEST_CASE("bad input ends training with one message, before a folder is made") {
  const TempDir dir;
  const std::string config = write_classifier(dir);
  const fs::path run = dir / "run";
  check_refused(cli({"train", dir / "absent.yaml", "--out", run}), "absent.yaml");
  check_refused(cli({"train", "transfromer", "--out", run}), "did you mean \"transformer\"");
  check_refused(cli({"train", config, "data.path=absent.safetensors", "--out", run}), "absent.safetensors");
  check_refused(cli({"train", config, "train.stpes=5", "--out", run}), "did you mean \"steps\"");
  check_refused(cli({"train", config, "optimizer.betas=[0.9, 1]", "--out", run}), "betas: every element must be");
  check_refused(cli({"train", config, "train.device=abacus", "--out", run}), "cpu, cuda or cuda:N");
  check_refused(cli({"train", "configs/char_gpt.yaml", "--out", run}), "data.path");
  check_refused(cli(tiny_gpt(dir.write("short.txt", "To be."), run)), "too short for one window");
  check_refused(cli(tiny_gpt(dir.write("latin1.txt", "ok\ncaf\xE9 au lait"), run)), "latin1.txt:2");
  if (!torch::cuda::is_available()) {
    check_refused(cli({"train", config, "train.device=cuda", "--out", run}), "train.device: cuda: there is no GPU");
  }
  CHECK_FALSE(fs::exists(run));
}

TEST_CASE("a loss that turns NaN ends the run and saves no broken weights") {
  const TempDir dir;
  const std::string config = write_classifier(dir);
  TensorDict rows = load(dir / "rows.safetensors");
  rows.get("x").slice(0, 0, 200).fill_(INFINITY);
  save(rows, dir / "rows.safetensors");
  check_refused(cli({"train", config, "--out", dir / "run"}), "the loss became NaN at step 1");
  CHECK_FALSE(fs::exists(dir / "run/checkpoint.safetensors"));
}

TEST_CASE("a character model learns a text, and generate continues it") {
  const TempDir dir;
  std::string text;
  for (int i = 0; i < 40; ++i) text += "größe αβγ ";
  const fs::path run = dir / "run";
  REQUIRE(cli(tiny_gpt(dir.write("text.txt", text), run)).status == 0);

  CHECK(cli({"generate", run, "--prompt", "grö", "--max-tokens", "17"}).out == "größe αβγ größe αβγ \n");
  const auto sample = [&](const std::string& seed, const std::string& top_k) {
    return cli({"generate", run, "--prompt", "g", "--temperature", "5", "--seed", seed, "--top-k", top_k}).out;
  };
  CHECK(sample("1", "0") == sample("1", "0"));
  CHECK(sample("1", "0") != sample("2", "0"));
  CHECK(sample("1", "1") == cli({"generate", run, "--prompt", "g"}).out);
  check_refused(cli({"generate", run, "--prompt", "é"}), "\"é\" (U+00E9)");
  check_refused(cli({"generate", run, "--prompt", "g", "--temperature", "-1"}), "--temperature");
  check_refused(cli({"generate", dir / "absent", "--prompt", "g"}), "absent");
}

TEST_CASE("the sample Transformer trains on a user's own pairs") {
  const TempDir dir;
  const fs::path pairs = dir.write("words.tsv", "one\tuno\ntwo\tdos\nthree\ttres\nfour\tcuatro\n");
  const fs::path run = dir / "run";
  REQUIRE(cli({"train", "transformer", "data.path=" + pairs.string(), "data.validation=0", "train.steps=100",
               "train.batch_size=8", "train.threads=1", "optimizer.warmup_steps=10", "--out", run})
              .status == 0);
  CHECK(cli({"generate", run, "--prompt", "four"}).out == "cuatro\n");
  CHECK(cli({"generate", run, "--prompt", "two"}).out == "dos\n");
}

TEST_CASE("a Hugging Face folder can be fine-tuned, and its run generates without it") {
  const TempDir dir;
  const fs::path folder = dir / "my gpt2";
  fs::copy("tests/fixtures/transformer/gpt2", folder);
  std::string text;
  for (int i = 0; i < 100; ++i) text += "To be, or not to be. ";
  REQUIRE(cli({"train", folder, "data.path=" + dir.write("text.txt", text).string(), "data.context=16", "train.steps=1",
               "optimizer.lr=0", "--out", dir / "run"})
              .status == 0);
  const CliResult before = cli({"generate", folder, "--prompt", "To be", "--max-tokens", "8"});
  REQUIRE(before.status == 0);
  tensordict::detail::remove_tree(folder);
  CHECK(cli({"generate", dir / "run", "--prompt", "To be", "--max-tokens", "8"}).out == before.out);
  CHECK(equal(read_model(dir / "run"), read_weights("tests/fixtures/transformer/gpt2")));

  REQUIRE(
      cli({"train", "tests/fixtures/transformer/gpt2", "data.path=" + (dir / "text.txt").string(), "data.context=16",
           "train.steps=150", "train.threads=1", "optimizer.lr=0.03", "model.dropout=0", "--out", dir / "tuned"})
          .status == 0);
  CHECK_THAT(before.out, !ContainsSubstring("or not"));
  CHECK_THAT(cli({"generate", dir / "tuned", "--prompt", "To be", "--max-tokens", "12"}).out,
             ContainsSubstring("To be, or not"));
}

TEST_CASE("every command that takes a config finds a sample by its name") {
  const TempDir dir;
  CHECK_THAT(cli({"check", "actor_critic"}).out, ContainsSubstring("discrete_actor"));
  CHECK_THAT(cli({"check", "continuous_policy.yaml"}).out, ContainsSubstring("continuous_actor"));
  CHECK_THAT(cli({"profile", "actor_critic", "--repeats", "1", "--batch-sizes", "2"}).out,
             ContainsSubstring("actor.sample"));
  CHECK_THAT(cli({"eval", "actor_critic"}).out, ContainsSubstring("val_cross_entropy"));
  REQUIRE(
      cli({"run", "actor_critic", "--input", "configs/data/thrusters.safetensors", "--output", dir / "out"}).status ==
      0);
  CHECK(load(dir / "out").get({"policy", "logits"}).size(1) == 4);
}

TEST_CASE("every command has help with an example") {
  for (const std::string command : {"train", "sweep", "eval", "compare", "check", "run", "generate", "arena", "play",
                                    "profile", "export", "inspect", "convert", "reference"}) {
    const CliResult result = cli({command, "--help"});
    CHECK(result.status == 0);
    CHECK_THAT(result.out, ContainsSubstring("Example: tensordict " + command));
  }
  CHECK_THAT(cli({"--version"}).out, Catch::Matchers::Matches("tensordict \\d+\\.\\d+\\.\\d+\n"));
  CHECK(cli({}).status == 2);
  check_refused(cli({"trian"}), "trian");
}

}  // namespace tensordict::testing::train_test
