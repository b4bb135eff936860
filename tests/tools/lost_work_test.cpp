// What the surroundings of the real program must not cost a run.

#include <tensordict/core/ops.h>
#include <tensordict/models/model.h>

#include <sys/file.h>

#include "support/errors.h"
#include "tools/process.h"
#include "tools/training.h"

namespace tensordict::testing::lost_work_test {

using Catch::Matchers::ContainsSubstring;
namespace fs = std::filesystem;

namespace {

struct Classifier {
  /// Runs `script` in a shell, where "$@" trains the classifier. Returns its exit status.
  int in_shell(const std::string& script) const {
    return Process({"/bin/sh", "-c", script, dir / "file", TENSORDICT_PROGRAM, "train", config, "--out", run}, log)
        .end(0);
  }

  TempDir dir;
  std::string config = write_classifier(dir);
  fs::path run = dir / "run";
  fs::path log = dir / "log";
};

}  // namespace

TEST_CASE_METHOD(Classifier, "a bad held-out row is named, and the steps before its evaluation are saved") {
  const TensorDict rows = load(dir / "rows.safetensors").clone();
  std::string cause = "holds the label 7";
  SECTION("a label out of range") { rows.get("label")[399] = 7; }
  SECTION("a number that makes the loss NaN") {
    rows.get("x")[399] = at::tensor({3e38F, -3e38F}) * 2;
    cause = "NaN";
  }
  save(rows, dir / "rows.safetensors");
  const CliResult result = cli({"train", config, "train.eval_every=0", "train.checkpoint_every=0", "--out", run});
  CHECK(result.status == 2);
  CHECK_THAT(result.err, ContainsSubstring("held-out row 39 (row 399 of the data)") && ContainsSubstring(cause));
  CHECK(saved_step(run) == 60);
  CHECK(read_metrics(run).size() == 60);
}

TEST_CASE_METHOD(Classifier, "training goes on when its output is a closed pipe") {
  // The reader has left before the program starts.
  CHECK(
      in_shell(R"({ until [ -e "$0" ]; do sleep 0.01; done; "$@" 2>&1; echo $? > "$0"; } | { exec <&-; : > "$0"; })") ==
      0);
  CHECK(read_text(dir / "file") == "0\n");
  CHECK(read_summary(run)["steps"] == 60);
}

TEST_CASE_METHOD(Classifier, "with its streams closed, no log line lands in a file of the run") {
  in_shell(R"(exec "$@" <&- >&- 2>&-)");
  CHECK(read_metrics(run).size() == 60);
  CHECK(read_summary(run)["steps"] == 60);
}

TEST_CASE_METHOD(Classifier, "a log that cannot grow is reported in the system's words, after the steps are saved") {
  CHECK(in_shell(R"(ulimit -f 32; exec "$@" train.steps=1000 train.checkpoint_every=0 train.eval_every=0)") == 2);
  CHECK_THAT(read_text(log), ContainsSubstring("metrics.jsonl: " + std::generic_category().message(EFBIG)));
  CHECK(saved_step(run) > 100);
}

TEST_CASE_METHOD(Classifier, "a path that cannot be reached is reported in the system's words") {
  fs::create_symlink("loop", dir / "loop");
  const std::string loop = dir / "loop";
  for (const Arguments& command : {Arguments{"train", loop},
                                   {"train", config, "--out", loop},
                                   {"eval", loop},
                                   {"train", config, "train.init=" + loop, "--out", run},
                                   {"generate", loop, "--prompt", "a"},
                                   {"compare", loop}}) {
    const CliResult result = cli(command);
    CHECK(result.status == 2);
    CHECK_THAT(result.err, ContainsSubstring(std::generic_category().message(ELOOP)));
  }
}

TEST_CASE_METHOD(Classifier, "a run is locked by a file, and a hang-up saves it") {
  Process process({TENSORDICT_PROGRAM, "train", config, "train.steps=100000000", "--out", run}, log);
  process.await_step(run, 5);
  const int file = open((run / ".lock").c_str(), O_RDWR);
  REQUIRE(file >= 0);
  CHECK(flock(file, LOCK_EX | LOCK_NB) != 0);
  close(file);
  CHECK(process.end(SIGHUP) == 1);
  CHECK(saved_step(run) == std::ssize(read_metrics(run)));
}

TEST_CASE("initial weights that were trained on other characters never change their meaning") {
  const TempDir dir;
  const auto train = [&](const std::string& letters, const fs::path& out, const std::string& init) {
    std::string text;
    for (int i = 0; i < 40; ++i) text += letters;
    return cli({"train", "char_gpt", "data.path=" + dir.write(letters, text).string(), "data.context=4",
                "model.width=8", "model.decoder_layers=1", "train.steps=1", "train.init=" + init, "--out", out});
  };
  REQUIRE(train("abc", dir / "first", "").status == 0);
  REQUIRE(train("bcd", dir / "a", dir / "first").status == 0);
  REQUIRE(train("bcd", dir / "b", dir / "first/checkpoint.safetensors").status == 0);
  CHECK(equal(read_model(dir / "a"), read_model(dir / "b")));
  CHECK(open_model(dir / "b").tokenizer->encode("abc") == open_model(dir / "first").tokenizer->encode("abc"));
}

#ifdef TENSORDICT_MPIEXEC
TEST_CASE_METHOD(Classifier, "ranks whose configs differ are refused by the field's name") {
  for (const std::string field : {"train.seed", "train.steps", "optimizer.lr", "model.modules.2.p"}) {
    const Arguments rank{"-n", "1", TENSORDICT_PROGRAM, "train", config, "--out", run};
    CHECK(Process(Arguments{TENSORDICT_MPIEXEC} + rank + Arguments{":"} + rank + Arguments{field + "=1"}, log).end(0) !=
          0);
    CHECK_THAT(read_text(log), ContainsSubstring("on rank 1, " + field + " is 1"));
    CHECK_FALSE(fs::exists(run));
  }
}

TEST_CASE_METHOD(Classifier, "a rank that cannot read its config ends the job") {
  const Arguments rank{"-n", "1", TENSORDICT_PROGRAM, "train", "--out", run};
  CHECK(Process(Arguments{TENSORDICT_MPIEXEC} + rank + Arguments{config, ":"} + rank + Arguments{dir / "absent.yaml"},
                log)
            .end(0) != 0);
  CHECK_THAT(read_text(log), ContainsSubstring("absent.yaml"));
}

TEST_CASE_METHOD(Classifier, "every rank starts from the weights of rank 0") {
  REQUIRE(cli({"train", config, "train.seed=5", "--out", dir / "start"}).status == 0);
  const Arguments train{TENSORDICT_PROGRAM, "train", config, "model.modules.2.p=0", "train.accumulate=2", "--out"};
  const Arguments init{"train.init=" + (dir / "start").string()};
  REQUIRE(Process(train + Arguments{dir / "one"} + init, log).end(0) == 0);
  const Arguments rank = Arguments{"-n", "1"} + train + Arguments{run};
  REQUIRE(Process(Arguments{TENSORDICT_MPIEXEC} + rank + init + Arguments{":"} + rank, log).end(0) == 0);
  CHECK(allclose(read_model(dir / "one"), read_model(run), 0, 1e-5));
}

TEST_CASE_METHOD(Classifier, "a job whose rank is stuck ends on SIGTERM") {
  Process job(Arguments{TENSORDICT_MPIEXEC, "-n", "2"} + noting_ids(dir / "pid") +
                  Arguments{TENSORDICT_PROGRAM, "train", config, "train.steps=100000000", "--out", run},
              log);
  job.await_step(run, 30);
  REQUIRE(kill(std::stoi(read_text(dir / "pid.1")), SIGSTOP) == 0);
  job.end(SIGTERM);
  CHECK_THAT(read_text(log), ContainsSubstring("did not end after SIGTERM"));
  CHECK(saved_step(run) >= 25);
}
#endif

}  // namespace tensordict::testing::lost_work_test
