// Training on a GPU, against the same on the CPU. `tools/dev gpu` runs these.

#include <tensordict/core/ops.h>
#include <tensordict/models/config/support/autocast.h>
#include <tensordict/models/modules.h>
#include <tensordict/models/recipe.h>

#include <catch2/catch_approx.hpp>
#include <catch2/catch_test_macros.hpp>
#include <torch/cuda.h>

#include "tools/training.h"

namespace tensordict::testing::gpu_test {

namespace {

struct Gpu {
  Gpu() {
    if (std::getenv("TENSORDICT_NEEDS_GPU") != nullptr) REQUIRE(torch::cuda::is_available());
    if (!torch::cuda::is_available()) SKIP("there is no GPU");
  }
};

}  // namespace

TEST_CASE_METHOD(Gpu, "the samples take the same first steps on a GPU") {
  const std::string text = "data.path=" + std::filesystem::absolute("docs/modules.md").string();
  for (const std::string name :
       {"actor_critic", "continuous_policy", "transformer", "tree_transformer", "char_gpt_fast"}) {
    INFO(name);
    const auto run_on = [&](const std::string& device) {
      std::vector<std::string> overrides{"train.steps=3", "train.precision=float32", "train.device=" + device};
      if (name == "char_gpt_fast") overrides.push_back(text);
      return Recipe("configs/" + name + ".yaml", {.overrides = overrides}).trainer({}).run();
    };
    const Metrics expected = run_on("cpu");
    const Metrics got = run_on("cuda");
    for (const char* key : {"loss", "grad_norm", "val_loss"})
      CHECK(got.at(key) == Catch::Approx(expected.at(key)).epsilon(1e-2));
  }
}

TEST_CASE_METHOD(Gpu, "a run learns on a GPU in either precision, and goes on on the CPU") {
  const TempDir dir;
  for (const std::string precision : {"float32", "bfloat16"}) {
    const std::string run = dir / precision;
    REQUIRE(cli({"train", write_classifier(dir), "train.device=cuda", "train.precision=" + precision, "--out", run})
                .status == 0);
    CHECK(read_summary(run)["accuracy"] >= 0.9);
    CHECK(cli({"train", run, "train.device=cpu", "--extend", "5"}).status == 0);
  }
}

TEST_CASE_METHOD(Gpu, "agents take the same first updates on a GPU") {
  for (const std::string name : {"ppo_cart_pole", "ppo_pendulum", "sac_pendulum", "dqn_cart_pole"}) {
    INFO(name);
    const auto run_on = [&](const std::string& device) {
      std::vector<std::string> overrides{"train.frames=null", "train.steps=1", "train.algorithm.rollout=128",
                                         "train.algorithm.eval_episodes=1", "train.device=" + device};
      if (!name.starts_with("ppo")) overrides.emplace_back("train.algorithm.warmup=100");
      return Recipe("configs/" + name + ".yaml", {.overrides = overrides}).trainer({}).run();
    };
    CHECK(run_on("cuda").at("value_loss") == Catch::Approx(run_on("cpu").at("value_loss")).epsilon(2e-2));
  }
}

TEST_CASE_METHOD(Gpu, "self-play searches with a network on a GPU") {
  const auto run_on = [&](const std::string& device) {
    const std::vector<std::string> overrides{"train.steps=3",     "data.games=32",     "data.simulations=4",
                                             "data.game.goal=20", "data.test_games=4", "train.device=" + device};
    return Recipe("configs/pig.yaml", {.overrides = overrides}).trainer({}).run();
  };
  CHECK(run_on("cuda").at("loss") == Catch::Approx(run_on("cpu").at("loss")).epsilon(0.1));
}

TEST_CASE_METHOD(Gpu, "a saved run of each kind goes on on a GPU, and then on the CPU again") {
  const std::filesystem::path saved = "tests/fixtures/release_2";
  const TempDir dir;
  for (const std::string name : {"ppo", "sac", "dqn", "self_play_rounds", "self_play_games", "table"}) {
    INFO(name);
    std::filesystem::copy(saved / "runs" / name, dir / name);
    for (const std::string device : {"cuda", "cpu"}) {
      std::vector<std::string> arguments{"train", dir / name, "train.device=" + device, "--extend", "4"};
      if (name == "table") arguments.push_back("data.path=" + (saved / "configs/parts.csv").string());
      CHECK(cli(arguments).err.empty());
    }
    CHECK(saved_step(dir / name) == saved_step(saved / "runs" / name) + 8);
  }
}

TEST_CASE_METHOD(Gpu, "recurrent layers stay in float32 under bfloat16 on a GPU") {
  for (const std::string type : {"gru", "lstm"}) {
    const ModulePtr layer =
        parse_module("{type: " + type + ", in_keys: [x], out_keys: [y], hidden_size: 8}", {{"x", {{5, 4}}}});
    const TensorDict td({{"x", at::randn({2, 5, 4}).to(at::kBFloat16).to(at::kFloat)}}, {2});
    const at::Tensor expected = layer->forward(td.copy()).get("y");
    layer->to(at::Device(at::kCUDA));
    const tensordict::detail::Autocast autocast(at::kCUDA, true);
    const at::Tensor got = layer->forward(td.to(at::kBFloat16).cuda()).get("y");
    REQUIRE(got.scalar_type() == at::kFloat);
    CHECK(got.cpu().allclose(expected, 0, 1e-3));
  }
}

}  // namespace tensordict::testing::gpu_test
