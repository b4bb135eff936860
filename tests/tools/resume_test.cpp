// These tests run the real program, so that they can kill it.

#include <tensordict/core/ops.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include <random>
#include <thread>

#include "tools/process.h"
#include "tools/training.h"

namespace tensordict::testing::resume_test {

using Catch::Matchers::ContainsSubstring;
namespace fs = std::filesystem;

TEST_CASE("a run that is killed 20 times ends bit for bit as an unbroken one") {
  const TempDir dir;
  const Arguments train{
      TENSORDICT_PROGRAM, "train", write_classifier(dir), "train.steps=3000", "train.checkpoint_every=7",
      "--resume",         "--out"};
  REQUIRE(Process(train + Arguments{dir / "whole"}, dir / "log").end(0) == 0);

  std::mt19937 random(1);
  const fs::path run = dir / "broken";
  for (int64_t round = 0; round < 20; ++round) {
    const int64_t saved = saved_step(run);
    const int64_t logged = fs::exists(run) ? std::ranges::count(read_text(run / "metrics.jsonl"), '\n') : 0;
    Process process(train + Arguments{run}, dir / "log");
    process.await_step(run, logged + 1 + static_cast<int64_t>(random() % 20));
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 3000));
    REQUIRE(process.end(SIGKILL) == -1);
    // Starting afresh each time would end with the same weights too.
    CHECK_THAT(read_text(dir / "log"), ContainsSubstring(saved > 0 ? "Resuming" : "Training") &&
                                           ContainsSubstring("for " + std::to_string(3000 - saved) + " steps"));
    CHECK(saved_step(run) >= std::ranges::count(read_text(run / "metrics.jsonl"), '\n') - 7);
  }
  CHECK(saved_step(run) >= 20);
  REQUIRE(Process(train + Arguments{run}, dir / "log").end(0) == 0);
  check_same_run(dir / "whole", run);
  CHECK(std::distance(fs::directory_iterator(run), {}) == 5);
}

TEST_CASE("a result that nothing reads is warned of, in a log without terminal codes") {
  const TempDir dir;
  const auto log_of = [&](const Arguments& overrides) {
    const Arguments command{TENSORDICT_PROGRAM, "train", "actor_critic",
                            "train.steps=2",    "--out", dir / std::to_string(overrides.size())};
    REQUIRE(Process(command + overrides, dir / "log").end(0) == 0);
    return read_text(dir / "log");
  };
  CHECK_THAT(log_of({}), !ContainsSubstring("overwrites"));
  CHECK_THAT(
      log_of({"model.actor.out_keys=[policy.action, spare, policy.logits]",
              "model.critic={type: continuous_actor, in_keys: [hidden], actions: 1, out_keys: [a, spare, value, s]}"}),
      ContainsSubstring("overwrites \"spare\"") && !ContainsSubstring("\033") && !ContainsSubstring("\r"));
}

TEST_CASE("Ctrl-C and SIGTERM save a checkpoint of the last step") {
  const int signal = GENERATE(SIGINT, SIGTERM);
  const TempDir dir;
  const fs::path run = dir / "run";
  Process process({TENSORDICT_PROGRAM, "train", write_classifier(dir), "train.steps=100000000",
                   "train.checkpoint_every=0", "--out", run},
                  dir / "log");
  process.await_step(run, 5);
  CHECK_THAT(cli({"train", run, "--resume"}).err, ContainsSubstring("in use by another"));
  CHECK(process.end(signal) == 1);
  const std::string step = std::to_string(read_metrics(run).size());
  CHECK_THAT(read_text(dir / "log"),
             ContainsSubstring("step " + step + " is saved") && !ContainsSubstring("\033") && !ContainsSubstring("\r"));
  CHECK_THAT(read_text(run / "checkpoint.safetensors"), ContainsSubstring("\"step\":\"" + step + "\""));
  CHECK_FALSE(fs::exists(run / "summary.json"));
}

TEST_CASE("resuming a finished run changes nothing, and a changed config or data is named") {
  const TempDir dir;
  const Arguments train{"train", write_classifier(dir), "--resume", "--out", dir / "run"};
  REQUIRE(cli(train).status == 0);
  const auto written = fs::last_write_time(dir / "run/checkpoint.safetensors");
  CHECK(cli(train + Arguments{"train.eval_every=3"}).status == 0);
  CHECK(cli({"train", dir / "run", "--resume"}).status == 0);

  const CliResult other_rate = cli(train + Arguments{"optimizer.lr=0.5"});
  CHECK(other_rate.status == 2);
  CHECK_THAT(other_rate.err, ContainsSubstring("optimizer.lr was 0.02 and is now 0.5"));
  write_classifier(dir, 1);
  CHECK_THAT(cli(train).err, ContainsSubstring("rows.safetensors is not what the run was trained on"));
  CHECK((fs::last_write_time(dir / "run/checkpoint.safetensors") == written));
}

TEST_CASE("a checkpoint of format version 1 loads and resumes") {
  const TempDir dir;
  fs::copy("tests/fixtures/run_v1", dir / "run");
  const TensorDict saved = read_model(dir / "run").clone();
  const at::Tensor x = at::ones({1, 2});
  const at::Tensor expected = at::linear(x, saved.get({"head", "weight"}), saved.get({"head", "bias"}));
  CHECK(load_pipeline(dir / "run")->forward(TensorDict({{"x", x}}, {1})).get("logits").allclose(expected));

  const CliResult result = cli({"train", dir / "run", "data.path=tests/fixtures/run_v1_rows.safetensors", "--resume"});
  REQUIRE(result.err.empty());
  CHECK(read_metrics(dir / "run").size() == 60);
  CHECK_FALSE(equal(read_model(dir / "run"), saved));
}

#ifdef TENSORDICT_MPIEXEC
TEST_CASE("two ranks match one process, and resume after one of them dies") {
  const TempDir dir;
  // Each rank draws its own dropout, so only a model without it can match. The batch does not divide evenly.
  const Arguments train{
      TENSORDICT_PROGRAM, "train", write_classifier(dir), "model.modules.2.p=0", "train.batch_size=15",
      "--resume",         "--out"};
  const Arguments two{TENSORDICT_MPIEXEC, "-n", "2"};
  REQUIRE(Process(train + Arguments{dir / "one"}, dir / "log").end(0) == 0);
  REQUIRE(Process(two + train + Arguments{dir / "two"}, dir / "log").end(0) == 0);
  CHECK(allclose(read_model(dir / "one"), read_model(dir / "two"), 0, 1e-5));

  const Arguments longer{"train.steps=3000", "train.checkpoint_every=100", "train.eval_every=0"};
  REQUIRE(Process(two + train + Arguments{dir / "whole"} + longer, dir / "log").end(0) == 0);
  Process job(two + noting_ids(dir / "pid") + train + Arguments{dir / "broken"} + longer, dir / "log");
  job.await_step(dir / "broken", 150);
  if (kill(std::stoi(read_text(dir / "pid.1")), SIGKILL) == 0) CHECK(job.end(0) != 0);
  REQUIRE(Process(two + train + Arguments{dir / "broken"} + longer, dir / "log").end(0) == 0);
  check_same_run(dir / "whole", dir / "broken");
}
#endif

}  // namespace tensordict::testing::resume_test
