// The programs, configs and runs of release 1 keep working. tests/package builds its example against an installation.

#include <tensordict/tensordict.h>

#include <catch2/catch_approx.hpp>

#include "support/errors.h"
#include "tools/process.h"
#include "tools/training.h"

namespace tensordict::testing::release_1_test {

namespace fs = std::filesystem;

namespace {

const fs::path kRelease = "tests/fixtures/release_1";

/// Trains until `step` has been logged, and gives the losses.
std::vector<double> losses_until(const Arguments& arguments, const fs::path& run, int64_t step) {
  Process process(
      Arguments{TENSORDICT_PROGRAM, "train"} + arguments + Arguments{"train.threads=1", "--resume", "--out", run},
      run.string() + ".log");
  process.await_step(run, step);
  process.end(SIGINT);
  INFO(read_text(run.string() + ".log"));
  std::vector<double> losses;
  for (const auto& line : read_metrics(run)) losses.push_back(line["loss"]);
  REQUIRE(std::ssize(losses) >= step);
  return losses;
}

}  // namespace

TEST_CASE("the configs of release 1 pass the check") {
  const TempDir dir;
  fs::copy(kRelease / "configs", dir / "configs");
  fs::create_directory_symlink(fs::absolute("configs/data"), dir / "configs/data");
  for (const std::string name : {"actor_critic", "char_gpt", "continuous_policy", "self_play", "transformer",
                                 "transformer_blocks", "tree_transformer"}) {
    Arguments arguments{"check", dir / "configs" / (name + ".yaml")};
    if (name == "char_gpt") arguments.push_back("data.path=" + (kRelease / "configs/self_play.yaml").string());
    const auto result = cli(arguments);
    INFO(name << ": " << result.err);
    CHECK(result.status == 0);
  }
}

TEST_CASE("runs that release 1 stopped go on as they did there") {
  const TempDir dir;
  for (const std::string name : {"actor_critic", "transformer", "self_play"}) {
    INFO(name);
    const fs::path run = dir / name;
    fs::copy(kRelease / "runs" / name, run);
    const auto expected = read_metrics(run);
    REQUIRE(saved_step(run) + 5 == std::ssize(expected));
    Arguments arguments{run};
    if (name == "actor_critic") arguments.emplace_back("data.path=configs/data/thrusters.safetensors");
    const std::vector<double> losses = losses_until(arguments, run, std::ssize(expected) + 1);
    // Self-play goes on with other games.
    for (std::size_t step = 0; step < expected.size() - (name == "self_play" ? 5 : 0); ++step) {
      CHECK(losses[step] == Catch::Approx(expected[step]["loss"].get<double>()).epsilon(1e-4));
    }
  }
}

}  // namespace tensordict::testing::release_1_test
