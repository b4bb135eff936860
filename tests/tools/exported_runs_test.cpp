// The commands on a model from PyTorch.

#include <tensordict/core/io.h>
#include <tensordict/core/ops.h>
#include <tensordict/models/exported.h>
#include <tensordict/models/model.h>
#include <tensordict/models/runs.h>
#include <tensordict/nn/state.h>

#include <ATen/ATen.h>

#include "models/exported_files.h"
#include "support/cli.h"
#include "support/files.h"
#include "support/libzip.h"

namespace tensordict::testing::exported_runs_test {

using Catch::Matchers::ContainsSubstring;
namespace fs = std::filesystem;

namespace {

std::string succeed(const std::vector<std::string>& command) {
  const CliResult result = cli(command);
  REQUIRE(result.err.empty());
  REQUIRE(result.status == 0);
  return result.out;
}

/// A trunk in `net.pt2` with a fresh head, on `rows.safetensors`.
std::string write_fine_tuning(const TempDir& dir) {
  fs::copy_file(exported_file("trunk"), dir / "net.pt2");
  at::manual_seed(0);
  const at::Tensor label = at::randint(2, {200}, at::kLong);
  save(TensorDict({{"x", at::randn({200, 1, 4, 4}) + 2 * label.view({-1, 1, 1, 1})}, {"label", label}}, {200}),
       dir / "rows.safetensors");
  return dir.write("tune.yaml", R"(
data: {type: tensordict, path: rows.safetensors}
model:
  type: sequential
  modules:
    - {type: exported, name: trunk, path: net.pt2, out_keys: [features]}
    - {type: linear, name: head, in_keys: [features], out_keys: [logits], out_features: 2}
loss: {type: cross_entropy, in_keys: [logits, label]}
optimizer: {lr: 0.03}
train: {steps: 60, batch_size: 16}
)");
}

}  // namespace

TEST_CASE_METHOD(WithLibzip, "every command that takes a model takes a .pt2 file") {
  const std::string file = exported_file("trunk"), rows = dir / "rows.safetensors", out = dir / "out.safetensors";
  const TensorDict expected =
      load(exported_file("trunk").parent_path() / "expected.safetensors").get_tensordict("trunk");
  save(TensorDict({{"x", expected.get({"inputs", "0"})}}, {5}), rows);
  for (const char* way : {"--batch-size=2", "--compiled"}) {
    succeed({"run", file, "--input", rows, "--output", out, way});
    CHECK(load(out).get("output").allclose(expected.get({"evaluation", "0"}), 1e-5, 1e-5));
  }
  CHECK_THAT(succeed({"check", file}), ContainsSubstring("x [1, 4, 4]"));
  CHECK_THAT(succeed({"inspect", file}), ContainsSubstring("running_mean"));
  succeed({"export", file, "--output", dir / "net.onnx"});
  CHECK_THAT(succeed({"profile", file, "--batch-sizes", "4"}),
             ContainsSubstring("BatchNorm2d") && ContainsSubstring("Dropout"));

  const std::string fixed = exported_file("trunk_fixed");
  check_refused(cli({"run", fixed, "--input", rows, "--output", out}), "dynamic_shapes=");
  save(TensorDict({{"x", at::ones({3, 1, 4, 4})}}, {3}), rows);
  succeed({"run", fixed, "--input", rows, "--output", out});
  check_refused(cli({"check", file, "model.out_keys=[a, b]"}), "one key for each of output");
}

TEST_CASE_METHOD(WithLibzip, "a run on an exported trunk learns, and stands without the file") {
  const std::string config = write_fine_tuning(dir), run = dir / "run";
  succeed({"train", config, "--out", run});
  CHECK(read_run(run).summary.at("val_loss") < 0.2);

  fs::copy_file(exported_file("trunk_training"), dir / "net.pt2", fs::copy_options::overwrite_existing);
  check_refused(cli({"train", config, "--out", run, "--extend", "5"}), "has changed since the run began");
  fs::remove(dir / "net.pt2");
  const std::string moved = dir / "moved";
  fs::rename(run, moved);
  succeed({"train", moved, "--extend", "5"});
  succeed({"eval", moved});
  succeed({"train", moved, "--out", dir / "again"});
  fs::rename(moved, run);
  succeed({"export", dir / "again/checkpoint.safetensors", "--output", dir / "w.safetensors"});
  CHECK(load(dir / "w.safetensors").get({"trunk", "body", "1", "num_batches_tracked"}).item<int64_t>() > 60);
}

TEST_CASE_METHOD(WithLibzip, "a frozen exported trunk keeps its weights and its statistics") {
  succeed({"train", write_fine_tuning(dir), "optimizer.groups={trunk: {frozen: true}}", "--out", dir / "run"});
  CHECK(equal(read_weights(dir / "run").get_tensordict("trunk"), read_weights(dir / "net.pt2")));
}

TEST_CASE_METHOD(WithLibzip, "an exported network is an agent's, and its weights go back under Python's names") {
  fs::copy_file(exported_file("policy"), dir / "net.pt2");
  const std::string config = dir.write("agent.yaml", R"(
env: {type: cart_pole, count: 4}
model:
  type: sequential
  modules:
    - {type: exported, path: net.pt2}
    - {type: probabilistic, in_keys: [logits], out_keys: [action]}
train: {algorithm: {type: ppo, rollout: 32}, frames: 512}
)");
  succeed({"train", config, "--out", dir / "run"});
  succeed({"export", dir / "run", "--output", dir / "w.safetensors"});
  const ModulePtr module = load_exported(dir / "net.pt2");
  const TensorDict first = state_dict(*module).clone();
  load_state_dict(*module, load(dir / "w.safetensors"));
  for (const Key& key : first.keys(Scope::Leaves)) CHECK(!first.get(key).equal(state_dict(*module).get(key)));
}

}  // namespace tensordict::testing::exported_runs_test
