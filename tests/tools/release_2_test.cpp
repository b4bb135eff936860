// Runs that release 2 left unfinished keep working. tests/fixtures/release_2/make_runs.py made them.

#include <tensordict/models/recipe.h>

#include <catch2/catch_approx.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "tools/process.h"
#include "tools/training.h"

namespace tensordict::testing::release_2_test {
namespace {

namespace fs = std::filesystem;

const fs::path kRelease2 = "tests/fixtures/release_2";

/// A copy of each of the runs in turn.
struct SavedRun {
  SavedRun() : name(GENERATE("ppo", "sac", "dqn", "self_play_rounds", "self_play_games", "table")) {
    fs::copy(original, run);
    if (name == "table") overrides.push_back("data.path=" + (kRelease2 / "configs/parts.csv").string());
  }

  std::string name;
  fs::path original = kRelease2 / "runs" / name;
  TempDir dir;
  fs::path run = dir / "run";
  Arguments overrides;
};

}  // namespace

TEST_CASE("runs of release 2 give the outputs and the scores that they gave there") {
  const SavedRun saved;
  INFO(saved.name);
  const std::string file = saved.name + ".safetensors";
  const fs::path input = saved.name == "table" ? kRelease2 / "configs/parts.csv" : kRelease2 / "inputs" / file;
  const CliResult ran = cli({"run", saved.run, "--input", input, "--output", saved.dir / file});
  REQUIRE(ran.err.empty());
  const TensorDict outputs = load(saved.dir / file);
  for (const auto& [key, value] : load(kRelease2 / "outputs" / file).items(Scope::Leaves)) {
    INFO(key.str());
    CHECK(outputs.get(key).allclose(value.tensor(), 1e-4, 1e-5));
  }

  const CliResult scored = cli(Arguments{"eval", saved.run, "--json"} + saved.overrides);
  REQUIRE(scored.err.empty());
  const auto scores = nlohmann::json::parse(scored.out);
  const auto expected = nlohmann::json::parse(read_text(kRelease2 / "outputs" / (saved.name + ".json")));
  for (const auto& score : expected.items()) {
    INFO(score.key());
    CHECK(scores.at(score.key()).get<double>() == Catch::Approx(score.value().get<double>()).epsilon(1e-3));
  }
}

TEST_CASE("runs of release 2 go on from their saved step and state to their end") {
  const SavedRun saved;
  const bool by_its_config = GENERATE(false, true);
  CAPTURE(saved.name, by_its_config);
  const fs::path config = by_its_config ? kRelease2 / "configs" / (saved.name + ".yaml") : saved.run;
  Trainer trainer = Recipe(config, {.overrides = saved.overrides}).trainer({.out = saved.run, .resume = true});
  const int64_t step = saved_step(saved.original);
  REQUIRE(step > 0);
  CHECK(trainer.steps_done() == step);

  // Saved again before any step, the state holds all that it held.
  trainer.save();
  const TensorDict state = load(saved.run / "checkpoint.safetensors");
  for (const auto& [key, value] : load(saved.original / "checkpoint.safetensors").items(Scope::Leaves)) {
    INFO(key.str());
    // The positions of rounds have moved into a replay buffer.
    const bool has_moved = saved.name == "self_play_rounds" && key.starts_with("data");
    const Key place = has_moved ? Key{"data", "rows", key.back()} : key;
    REQUIRE(state.contains(place));
    CHECK(state.get(place).equal(value.tensor()));
  }

  trainer.run();
  CHECK(trainer.finished());
  const auto earlier = read_metrics(saved.original);
  const auto lines = read_metrics(saved.run);
  REQUIRE(std::ssize(lines) == trainer.last_step());
  CHECK(std::equal(earlier.begin(), earlier.begin() + step, lines.begin()));
  CHECK_FALSE(equal(read_model(saved.run), read_model(saved.original)));
}

}  // namespace tensordict::testing::release_2_test
