// The bridge to Python, against real Gymnasium and PettingZoo.

#include <tensordict/core/io.h>
#include <tensordict/models/config/document.h>
#include <tensordict/models/model.h>
#include <tensordict/models/modules.h>
#include <tensordict/models/rl.h>
#include <tensordict/nn/state.h>

#include <catch2/generators/catch_generators.hpp>

#include "support/c_program.h"
#include "support/errors.h"
#include "tools/process.h"
#include "tools/training.h"

namespace tensordict::testing::gymnasium_test {

using Catch::Matchers::ContainsSubstring;

namespace {

const std::filesystem::path kTasks = "tests/fixtures/environments/tasks.py";

struct WithPython {
  WithPython() {
    static const bool kHasBoth =
        Process({"/bin/sh", "-c", "python -c 'import gymnasium, pettingzoo'"}, dir / "log").end(0) == 0;
    if (!kHasBoth) SKIP("the Python on the PATH lacks gymnasium or pettingzoo");
    std::filesystem::copy_file(kTasks, dir / "tasks.py");
  }

  std::shared_ptr<rl::Environment> make(const std::string& yaml) const {
    return Registry::builtin().make<rl::Environment>(tensordict::detail::parse_config(yaml, dir / "env.yaml"));
  }

  std::string write_agent(const std::string& env) const {
    return dir.write("agent.yaml", "env: " + env + R"(
model:
  type: sequential
  modules:
    - {type: discrete_actor, name: actor, in_keys: [obs], hidden: [16]}
    - {type: value_head, name: critic, in_keys: [obs], hidden: [16]}
optimizer: {lr: 0.02, schedule: constant}
train: {algorithm: {type: ppo, rollout: 16, epochs: 4, gamma: 0, eval_episodes: 16}, frames: 2560, batch_size: 64, threads: 1}
)");
  }

  TempDir dir;
};

TensorDict begin_all(rl::Environment& environment) {
  std::vector<rl::Start> starts(environment.count());
  for (int64_t i = 0; i < environment.count(); ++i) starts[i] = {i, static_cast<std::uint64_t>(i)};
  return environment.reset(starts).clone();
}

TensorDict choose(const at::Tensor& choices) { return {{{"action", choices}}, choices.sizes()}; }

}  // namespace

TEST_CASE_METHOD(WithPython, "CartPole in Python has the episodes of the built-in one, on any number of workers") {
  const auto play = [&](const std::string& yaml) {
    const auto environment = make(yaml);
    const ModulePtr policy =
        parse_module("{type: discrete_actor, in_keys: [obs], hidden: [], actions: 2}", environment->specs());
    for (const at::Tensor& weight : policy->parameters()) weight.detach().zero_();
    std::vector<TensorDict> steps;
    for (const std::uint64_t seed : {3, 4}) {
      environment->reset(std::array{rl::Start{0, seed}, rl::Start{1, seed + 10}, rl::Start{2, seed + 20}});
      for (int time = 0; time < 6; ++time)
        steps.push_back(environment->step(choose(at::tensor({0L, 1L, time % 2L}))).clone());
    }
    return std::pair(stack(steps), rl::Collector(environment, policy).collect(60));
  };
  const auto [steps, collected] = play("{type: gymnasium, id: CartPole-v1, count: 3, max_steps: 20}");
  CHECK(allclose(steps, play("{type: cart_pole, count: 3, max_steps: 20}").first, 1e-5, 1e-6));
  CHECK(equal(collected, play("{type: gymnasium, id: CartPole-v1, count: 3, max_steps: 20, workers: 2}").second));

  // A fall shows the fallen pole, which no reset gives.
  const at::Tensor fell = collected.get({"next", "terminated"});
  REQUIRE(fell.any().item<bool>());
  CHECK(collected.get({"next", "obs"}).select(-1, 2).index({fell}).abs().gt(0.2).all().item<bool>());
  CHECK(collected.get({"next", "truncated"}).any().item<bool>());
}

TEST_CASE_METHOD(WithPython, "every sort of space crosses both ways, and arguments arrive as data") {
  const auto environment = make(R"yaml({type: gymnasium, make: "tasks:Mirror",
      args: {text: "'\"); import os; os._exit(3) # $(x) é\n", numbers: [1, 2.5, true, null, None, 007]}})yaml");
  begin_all(*environment);
  const TensorDict action({{"aim", at::tensor({-0.5F, 9.F}).view({1, 2})},
                           {"keys", at::tensor({1L, 0L, 1L}).view({1, 3})},
                           {"move", at::tensor({3L})}},
                          {1});
  const TensorDict shown = environment->step(TensorDict({{"action", action}}, {1}));
  CHECK(equal(shown.get_tensordict("obs"), TensorDict({{"aim", at::tensor({-0.5F, 3.F}).view({1, 1, 2})},
                                                       {"keys", action.get("keys").to(at::kBool)},
                                                       {"move", action.get("move")},
                                                       {"picture", at::full({1, 2, 2, 3}, 200, at::kByte)}},
                                                      {1})));
  CHECK(shown.get("reward").item<float>() == 1);
}

TEST_CASE_METHOD(WithPython, "a Dict observation and a masked MultiDiscrete action train from YAML, and leave Python") {
  const std::string config = write_agent(R"({type: gymnasium, make: "tasks:Orders", count: 8})");
  REQUIRE(cli({"train", config, "--out", dir / "whole"}).status == 0);
  CHECK(read_summary(dir / "whole")["return"] > 9.5);

  REQUIRE(cli({"train", config, "train.frames=1152", "--out", dir / "broken"}).status == 0);
  REQUIRE(cli({"train", dir / "broken", "--extend", "11"}).status == 0);
  CHECK(equal(read_model(dir / "whole"), read_model(dir / "broken")));

  const auto environment = make(R"({type: gymnasium, make: "tasks:Orders", count: 8})");
  const TensorDict shown = begin_all(*environment).select({"obs", "legal"});
  CHECK(environment->render(7).sizes().equals({4, 6, 3}));
  std::filesystem::remove(dir / "tasks.py");
  const at::Tensor action = load_pipeline(dir / "whole")->forward(shown).get("action");
  CHECK(action.select(1, 0).equal(shown.get({"obs", "dish"})));
  CHECK(action.select(1, 1).equal(shown.get({"obs", "table", "0"}).argmax(1)));
  CHECK(cli({"export", dir / "whole", "--output", dir / "policy.onnx", "--keys", "action"}).status == 0);
}

TEST_CASE_METHOD(WithPython, "the manual's own environment learns and exports") {
  const std::string page = read_text("docs/gymnasium.md");
  const auto block = [&](const std::string& language) {
    const std::size_t start = page.find('\n', page.find("```" + language)) + 1;
    return page.substr(start, page.find("```", start) - start);
  };
  dir.write("greenhouse.py", block("python"));
  REQUIRE(cli({"train", dir.write("greenhouse.yaml", block("yaml")), "--out", dir / "run"}).status == 0);
  // Random actions earn about -14.
  CHECK(read_summary(dir / "run")["return"] > -6);
  if (!lacks_kernels())
    CHECK(cli({"export", dir / "run", "--output", dir / "policy.c", "--keys", "action"}).status == 0);
}

TEST_CASE_METHOD(WithPython, "a Discrete observation stays one-hot after standardize, and a picture of floats is one") {
  const auto first_weight = [&](const std::string& env, const std::string& step, int skipped = 0) {
    const TempDir run;
    const auto config = dir.write(
        "first.yaml", "env: {type: gymnasium, " + env + "}\nmodel: {type: sequential, modules: [" + step + R"(,
        {type: discrete_actor, in_keys: [obs], hidden: []}, {type: value_head, in_keys: [obs], hidden: []}]}
train: {algorithm: {type: ppo, rollout: 4, epochs: 1, eval_episodes: 1}, frames: 4})");
    REQUIRE(cli({"train", config, "--out", run / "run"}).status == 0);
    return load_pipeline(run / "run")->parameters().at(skipped).sizes().vec();
  };
  CHECK(first_weight("id: FrozenLake-v1", "{type: standardize, in_keys: [obs]}") == std::vector<int64_t>{4, 16});
  CHECK(first_weight(R"(make: "tasks:Camera")", "{type: convnet, in_keys: [obs], channels: [2]}") ==
        std::vector<int64_t>{2, 3, 3, 3});
  for (const std::string grid : {"heat", "shelves"}) {
    const std::string steps =
        "{type: standardize, in_keys: [obs]}, {type: convnet, channels: [2], in_keys: [obs." + grid;
    CHECK(first_weight(R"(make: "tasks:Shop")", steps + "]}") == std::vector<int64_t>{2, 1, 3, 3});
  }
  // What a convolution wrote has its channels first, however many they are.
  CHECK(first_weight(R"(make: "tasks:Camera")",
                     "{type: conv, in_keys: [obs], out_channels: 16}, {type: convnet, in_keys: [obs], channels: [2]}",
                     2) == std::vector<int64_t>{2, 16, 3, 3});
}

TEST_CASE_METHOD(WithPython,
                 "integers stay amounts, and a policy wired by hand keeps its mask, outside the environment") {
  const auto config = dir.write("shop.yaml", R"(env: {type: gymnasium, make: "tasks:Shop", count: 8}
model:
  type: sequential
  modules:
    - {type: standardize, in_keys: [obs]}
    - {type: linear, in_keys: [obs], out_keys: [logits], out_features: 3}
    - {type: probabilistic, in_keys: [logits]}
    - {type: value_head, in_keys: [obs.cash, obs.dish], hidden: []}
train: {algorithm: {type: ppo, rollout: 8, epochs: 1, eval_episodes: 1}, frames: 64})");
  REQUIRE(cli({"train", config, "--out", dir / "run"}).status == 0);
  REQUIRE(cli({"eval", dir / "run", "--episodes", "40", "--output", dir / "steps.safetensors"}).status == 0);
  const TensorDict steps = load(dir / "steps.safetensors");
  CHECK(steps.get({"obs", "shelves"}).scalar_type() == at::kShort);

  const ModulePtr policy = load_pipeline(dir / "run");
  const TensorDict answers = policy->forward(steps.select({"obs", "legal"}).clone());
  CHECK(answers.get("action").equal(steps.get("action")));
  CHECK(answers.get({"obs", "cash"}).abs().max().item<float>() < 4);
  CHECK(policy->parameters().at(2).size(1) == 1 + 3);

  const auto pupil = dir.write("pupil.yaml", R"(data: {type: tensordict, path: steps.safetensors}
model:
  type: sequential
  modules:
    - {type: standardize, in_keys: [obs]}
    - {type: discrete_actor, in_keys: [obs], out_keys: [pupil.action, pupil.log_prob, pupil.logits], hidden: [], actions: 3}
loss: {type: nll, in_keys: [pupil.logits, action]}
train: {steps: 1})");
  REQUIRE(cli({"train", pupil, "--out", dir / "pupil"}).status == 0);
  CHECK(load_pipeline(dir / "pupil")->parameters().at(0).size(1) == 1 + 3 + 16 + 12);
  CHECK(cli({"eval", dir / "pupil", "env.type=gymnasium", "env.make=tasks:Shop", "env.folder=" + dir.path().string(),
             "model.modules.1.out_keys=null", "--episodes", "2"})
            .status == 0);

  const auto agent = write_agent(R"({type: gymnasium, make: "tasks:Shop"})");
  CHECK_THAT(cli({"check", agent, "model.modules.actor.in_keys=[obs.cash,obs.heat]"}).err,
             ContainsSubstring("the second key is a mask of 3 choices"));
}

TEST_CASE_METHOD(WithPython, "an instance that fails is named, and a reset starts anew") {
  const auto [way, cause] = GENERATE(table<std::string, std::string>({{"raise", "RuntimeError: the wheel came off"},
                                                                      {"die", "died of signal 9"},
                                                                      {"hang", "no answer"},
                                                                      {"shape", "has shape (3,)"},
                                                                      {"four", "got 4 values"}}));
  const auto environment = make(R"({type: gymnasium, make: "tasks:Faulty", count: 3, args: {way: )" + way + "}" +
                                (way == "hang" ? ", timeout: 0.3}" : "}"));
  begin_all(*environment);
  CHECK_THROWS_WITH(environment->step(choose(at::tensor({0L, 1L, 0L}))),
                    ContainsSubstring("instance 1") && ContainsSubstring(cause));
  if (way == "die") CHECK(begin_all(*environment).get("obs").size(0) == 3);
}

TEST_CASE_METHOD(WithPython, "a run whose environment raises shows the traceback, and keeps its finished steps") {
  const std::string config = write_agent(R"({type: gymnasium, make: "tasks:Faulty", args: {way: raise, after: 55}})");
  const CliResult result = cli({"train", config, "train.batch_size=16", "--out", dir / "run"});
  CHECK(result.status != 0);
  CHECK_THAT(result.err, ContainsSubstring("instance 0") && ContainsSubstring("tasks.py\", line"));
  CHECK(saved_step(dir / "run") == 3);
}

#ifdef __linux__
TEST_CASE_METHOD(WithPython, "a child that hangs ends with a parent that is killed") {
  const std::string config =
      write_agent(R"({type: gymnasium, make: "tasks:Faulty", args: {way: hang, after: 20, note: )" +
                  (dir / "child").string() + "}}");
  Process parent({TENSORDICT_PROGRAM, "train", config, "train.batch_size=16", "--out", dir / "run"}, dir / "log");
  parent.await_step(dir / "run", 1);
  const std::filesystem::path child = std::filesystem::path("/proc") / read_text(dir / "child") / "exe";
  REQUIRE(std::filesystem::exists(child));
  parent.end(SIGKILL);
  std::error_code gone;
  for (int tries = 0; tries < 3000 && std::filesystem::exists(child, gone); ++tries) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  CHECK(!std::filesystem::exists(child, gone));
}
#endif

TEST_CASE_METHOD(WithPython, "PettingZoo's agents are a batch dimension, and leave one by one") {
  const auto environment = make(R"({type: pettingzoo, make: "tasks:Relay", count: 2})");
  CHECK(begin_all(*environment).get("active").all().item<bool>());
  for (int64_t time = 0; time < 3; ++time) {
    const TensorDict shown = environment->step(choose(at::ones({2, 3}, at::kLong))).index({1});
    const at::Tensor agents = at::arange(3);
    CHECK(shown.get("active").equal(agents > time));
    CHECK(shown.get("reward").equal((agents >= time).to(at::kFloat)));
    CHECK(shown.get(time < 2 ? "terminated" : "truncated").equal(agents == time));
    CHECK(shown.get("obs")[time].item<int64_t>() == time + 1);
  }
  const std::string config = write_agent(R"({type: pettingzoo, make: "tasks:Relay", count: 4})");
  REQUIRE(cli({"train", config, "--out", dir / "run"}).status == 0);
  CHECK(read_summary(dir / "run")["return"] == 2);
}

TEST_CASE_METHOD(WithPython, "what is missing or mistaken is named") {
  CHECK_ERROR(ConfigError, "pip install gymnasium", make("{type: gymnasium, id: CartPole-v1, python: no-such-python}"));
  const std::filesystem::path bare = dir.write("bare", "#!/bin/sh\nexec python -I -S \"$@\"\n");
  std::filesystem::permissions(bare, std::filesystem::perms::owner_all);
  CHECK_ERROR(ConfigError, "-m pip install pettingzoo", make("{type: pettingzoo, id: a.b, python: ./bare}"));
  CHECK_ERROR(ConfigError, "CartPole", make("{type: gymnasium, id: CartPol-v1}"));
  CHECK_ERROR(ConfigError, "there is no module \"task\"", make(R"({type: gymnasium, make: "task:Orders"})"));
  CHECK_ERROR(ConfigError, "whose type is pettingzoo", make(R"({type: gymnasium, make: "tasks:Relay"})"));
  CHECK_ERROR(ConfigError, "module:name", make("{type: gymnasium, make: tasks.py}"));
}

}  // namespace tensordict::testing::gymnasium_test
