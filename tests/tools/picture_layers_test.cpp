// The layers for boards and pictures, and batch norm under each kind of training.

#include "tools/picture_layers.h"

#include <tensordict/models/inference.h>
#include <tensordict/models/network.h>
#include <tensordict/models/rl.h>
#include <tensordict/nn/compile.h>
#include <tensordict/nn/export_c.h>
#include <tensordict/nn/state.h>

#include <torch/csrc/autograd/autograd.h>

#include "models/acting.h"
#include "nn/differences.h"
#include "support/c_program.h"
#include "tools/training.h"

namespace tensordict::testing::picture_layers_test {
namespace {

TensorDict rows_for(const Spec& spec, const std::vector<int64_t>& batch) {
  std::vector<int64_t> sizes = batch;
  sizes.insert(sizes.end(), spec.shape.begin(), spec.shape.end());
  return {{{"x", spec.dtype == at::kByte ? at::randint(256, sizes, at::kByte) : at::randn(sizes) * 2 + 1}}, batch};
}

/// With weights and statistics that are not their first ones.
ModulePtr used_module(const PictureLayer& layer) {
  at::manual_seed(0);
  ModulePtr module = parse_module(layer.yaml(), {{"x", layer.input}});
  for (const Tensor& weight : module->parameters()) weight.detach().normal_();
  module->forward(rows_for(layer.input, {4}));
  return module;
}

TEST_CASE("picture layers give LibTorch's outputs, gradients and statistics, for any batch") {
  for (PictureLayer& layer : picture_layers()) {
    INFO(layer.fields);
    const ModulePtr module = used_module(layer);
    load_state_dict(*layer.oracle->ptr(0), state_dict(*module));
    for (const std::vector<int64_t>& batch : {std::vector<int64_t>{5}, {2, 3}, {}}) {
      module->train(!batch.empty());
      layer.oracle->train(!batch.empty());
      const TensorDict td = rows_for(layer.input, batch);
      const Tensor x = td.get("x").requires_grad_(layer.input.dtype == at::kFloat);
      const Tensor found = module->forward(td.copy()).get("y");
      const Tensor wanted = layer.oracle->forward(td.reshape({td.numel()}).get("x"));
      check_near(found, TensorDict({{"y", wanted}}, {td.numel()}).reshape(batch).get("y"));
      if (!x.requires_grad()) continue;
      const Tensor slope = at::randn_like(wanted);
      check_near(torch::autograd::grad({found}, {x}, {slope.view_as(found)})[0],
                 torch::autograd::grad({wanted}, {x}, {slope})[0]);
    }
    CHECK(allclose(state_dict(*module), state_dict(*layer.oracle->ptr(0))));
  }
}

TEST_CASE("picture layers train accelerated, compile and leave as C, with no fallback") {
  if (lacks_kernels()) SKIP();
  for (const PictureLayer& layer : picture_layers()) {
    INFO(layer.fields);
    Twins twins([&] { return used_module(layer); });
    for (const int64_t rows : {5, 5, 1}) {
      const Tensor x = rows_for(layer.input, {rows}).get("x");
      x.is_floating_point() ? twins.check_all_ways(x.requires_grad_()) : twins.check(x, Way::NoGrad);
    }
    twins.check_planned();

    TensorDictModule& module = *twins.plain;
    const TensorDict rows = rows_for(layer.input, {3});
    const TempDir dir;
    export_c(module, rows, dir / "net.c");
    CProgram(dir / "net.c").check_agrees(module, rows);
    const auto compiled = compile(module, rows_for(layer.input, {1}));
    check_near(compiled->forward(rows.copy()).get("y"), module.forward(rows.copy()).get("y"));
    CHECK(compiled->fallbacks().empty());
  }
}

TEST_CASE("picture layers refuse what does not fit, by its field") {
  const auto build = [](const std::string& fields, const Spec& input = {{6, 5, 7}}) {
    return parse_module("{in_keys: [x], type: " + fields + "}", {{"x", input}});
  };
  CHECK_ERROR(ConfigError, "does not divide the input's channels, 6", build("group_norm, groups: 4"));
  CHECK_ERROR(ConfigError, "does not divide the input's channels, 6", build("conv, out_channels: 8, groups: 4"));
  CHECK_ERROR(ConfigError, "does not divide out_channels, 8", build("conv, out_channels: 8, groups: 3"));
  CHECK_ERROR(ConfigError, "must have channels", build("batch_norm", {{}}));
  CHECK_ERROR(ConfigError, "1 to 3 spatial dimensions", build("max_pool", {{6}}));
  CHECK_ERROR(ConfigError, "a window of 6 does not fit", build("max_pool, kernel_size: 6"));
  CHECK_ERROR(ConfigError, "more than half", build("avg_pool, kernel_size: 3, padding: 2"));
  CHECK_ERROR(ConfigError, "stride needs a kernel_size", build("avg_pool, stride: 2"));
  CHECK_ERROR(ConfigError, "has 210 elements", build("reshape, shape: [4, -1]"));
  CHECK_ERROR(ConfigError, "has 210 elements", build("reshape, shape: [4294967296, 4294967296]"));
  CHECK_ERROR(ConfigError, "at most one -1", build("reshape, shape: [-1, -1]"));
  CHECK_ERROR(ConfigError, "an order of [0, 1, 2]", build("permute, dims: [0, 1, 1]"));
  CHECK_ERROR(ConfigError, "one for each channel", build("scale, factor: [1, 2]"));
  CHECK_ERROR(ConfigError, "finite", build("scale, offset: 1e60"));
}

ModulePtr norm_of(const std::string& fields) {
  return parse_module("{type: batch_norm, " + fields + "}", {{"obs", {{3}}}});
}

TEST_CASE("a batch of one vector leaves a batch norm's statistics alone") {
  const ModulePtr norm = norm_of("in_keys: [obs], out_keys: [y]");
  const TensorDict before = state_dict(*norm).clone();
  check_near(norm->forward(TensorDict({{"obs", at::full({1, 3}, 2.F)}}, {1})).get("y"), at::full({1, 3}, 2.F));
  CHECK(equal(state_dict(*norm), before));
}

TEST_CASE("a target network keeps the batch statistics that belong to its weights") {
  const ModulePtr norm = norm_of("in_keys: [obs], out_keys: [y]");
  TargetNetwork target(norm);
  const TensorDict rows({{"obs", at::randn({8, 3}) + 10}}, {8});
  const Tensor before = target.forward(rows).get("y");
  norm->forward(rows.copy());
  CHECK(target.forward(rows).get("y").equal(before));
  norm->eval();
  const Tensor after = norm->forward(rows.copy()).get("y");
  CHECK_FALSE(after.allclose(before));

  TargetNetwork resumed(norm);
  resumed.load_state(target.state());
  CHECK(resumed.forward(rows).get("y").equal(before));
  resumed.load_state(target.state().select({"0", "1"}));
  check_near(resumed.forward(rows).get("y"), after);
  target.follow();
  check_near(target.forward(rows).get("y"), after);
}

/// Trains `whole` in one go and `broken` in two, through `run`.
void check_resumes(const TempDir& dir, const Arguments& train, const std::function<int(const Arguments&)>& run) {
  REQUIRE(run(train + Arguments{"train.steps=8", "--out", dir / "whole"}) == 0);
  REQUIRE(run(train + Arguments{"train.steps=4", "--out", dir / "broken"}) == 0);
  REQUIRE(run({"train", dir / "broken", "--extend", "4", "--resume"}) == 0);
  const TensorDict whole = read_model(dir / "whole");
  CHECK(equal(whole, read_model(dir / "broken")));
  CHECK(whole.get({"norm", "running_mean"}).ne(0).any().item<bool>());
}

int run_here(const Arguments& arguments) {
  const CliResult result = cli(arguments);
  UNSCOPED_INFO(result.err);
  return result.status;
}

TEST_CASE("agents with a batch norm resume exactly, and PPO takes in each rollout once") {
  struct Case {
    const char* env;
    const char* heads;
    const char* algorithm;
    int64_t batches;
  };
  for (const auto& [env, heads, algorithm, batches] :
       {Case{"cart_pole", "{type: discrete_actor, in_keys: [x]}, {type: value_head, in_keys: [x]}", "ppo, rollout: 16",
             8},
        Case{"cart_pole", "{type: discrete_actor, in_keys: [x]}", "dqn, warmup: 0, final_epsilon: 1", 0},
        Case{"pendulum", "{type: continuous_actor, in_keys: [x]}", "sac, warmup: 0", 0}}) {
    INFO(algorithm);
    const TempDir dir;
    const auto config = dir.write(
        "agent.yaml",
        c10::str("env: {type: ", env, ", count: 2}\n",
                 "model: {type: sequential, modules: [{type: batch_norm, name: norm, in_keys: [obs], out_keys: [x]}, ",
                 heads, "]}\n",
                 "optimizer: {schedule: constant}\ntrain: {batch_size: 8, threads: 1, algorithm: {type: ", algorithm,
                 "}}"));
    check_resumes(dir, {"train", config}, run_here);
    if (batches > 0) CHECK(read_model(dir / "whole").get({"norm", "num_batches_tracked"}).item<int64_t>() == batches);
  }
}

TEST_CASE("acting leaves alone a batch norm in the step that writes the action") {
  const ModulePtr policy = parse_module(R"({type: sequential, modules: [
      {type: linear, in_keys: [obs], out_keys: [action], out_features: 1},
      {type: residual, in_keys: [action], module: {type: batch_norm, in_keys: [action]}}]})",
                                        {{"obs", {{3}}}});
  const TensorDict before = state_dict(*policy).clone();
  rl::Collector(builtin_environment("{type: pendulum, count: 4}"), policy).collect(5);
  CHECK(equal(state_dict(*policy), before));
}

const Arguments kShortSelfPlay{"train",
                               "configs/connect_four_conv.yaml",
                               "data.games=4",
                               "data.simulations=2",
                               "data.play_every=2",
                               "data.test_games=0",
                               "train.batch_size=16",
                               "optimizer.schedule=constant",
                               "optimizer.final_lr=null",
                               "optimizer.warmup_steps=0"};

TEST_CASE("self-play with a residual conv net resumes exactly, and its games leave the statistics alone") {
  const TempDir dir;
  check_resumes(dir, kShortSelfPlay, run_here);
  CHECK(read_model(dir / "whole").get({"norm", "num_batches_tracked"}).item<int64_t>() == 8);
}

#ifdef TENSORDICT_MPIEXEC
TEST_CASE("ranks share a batch norm's statistics, and resume exactly") {
  const TempDir dir;
  const auto run = [&](const Arguments& arguments) {
    return Process(Arguments{TENSORDICT_MPIEXEC, "-n", "2", TENSORDICT_PROGRAM} + arguments, dir / "log").end(0);
  };
  check_resumes(dir, kShortSelfPlay, run);

  // The mean of the data does not depend on who sees which rows.
  const Arguments train{"train", write_classifier(dir),
                        "model.modules=[{type: batch_norm, name: norm, in_keys: [x], out_keys: [logits]}]",
                        "train.steps=5"};
  REQUIRE(run(train + Arguments{"--out", dir / "two"}) == 0);
  REQUIRE(run_here(train + Arguments{"--out", dir / "one"}) == 0);
  check_near(read_model(dir / "two").get({"norm", "running_mean"}),
             read_model(dir / "one").get({"norm", "running_mean"}));
}
#endif

}  // namespace
}  // namespace tensordict::testing::picture_layers_test
