// What agents must get right without being told: units, modes, masks, threads, failures and sizes.

#include <tensordict/models/agents.h>
#include <tensordict/models/modules.h>
#include <tensordict/models/recipe.h>
#include <tensordict/models/rl.h>
#include <tensordict/models/standardize.h>
#include <tensordict/nn/make_module.h>
#include <tensordict/nn/sequential.h>
#include <tensordict/nn/state.h>

#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>
#include <catch2/generators/catch_generators.hpp>
#include <torch/nn/modules/batchnorm.h>

#include <thread>

#include "models/acting.h"
#include "support/errors.h"
#include "tools/training.h"

namespace tensordict::testing::agent_defaults_test {

namespace {

using Words = std::vector<std::string>;

/// A simulator whose step is a function. It shows noise, and what that function sets.
struct Scripted : rl::Simulator {
  using Step = std::function<rl::Outcome(std::span<const float> action, std::span<float> obs)>;
  Scripted(rl::Spaces shape, Step on_step) : shape(std::move(shape)), on_step(std::move(on_step)) {}

  rl::Spaces spaces() const override { return shape; }
  void reset(std::uint64_t seed, std::span<float> obs) override {
    random = rl::Random(seed);
    std::ranges::fill(obs, 0.F);
    obs[0] = static_cast<float>(random.uniform(-1, 1));
  }
  rl::Outcome step(std::span<const float> action, std::span<float> obs) override {
    const rl::Outcome outcome = on_step(action, obs);
    obs[0] = static_cast<float>(random.uniform(-1, 1));
    return outcome;
  }

  rl::Spaces shape;
  Step on_step;
  rl::Random random{0};
};

std::shared_ptr<rl::Environment> scripted(const rl::Spaces& spaces, const Scripted::Step& step, int64_t max_steps = 5) {
  return rl::make_environment([&] { return std::make_unique<Scripted>(spaces, step); },
                              {.count = 2, .max_steps = max_steps});
}

Registry with_task(const rl::EnvironmentFactory& make) {
  return Registry::builtin().add<rl::Environment>("task", [=](const Config& /*config*/) { return make(); });
}

/// A config whose steps have 32 frames. `before` are modules ahead of the heads, and `actor` further fields of that.
std::string agent_config(const TempDir& dir, const std::string& algorithm, bool discrete,
                         const std::string& before = "", const std::string& actor = "") {
  const std::string replay =
      "rollout: 4, rounds: 4, updates: 4, warmup: 16, capacity: 70, n_step: 2, priority_alpha: 0.5";
  const std::string fields = algorithm == "ppo" ? "rollout: 16, epochs: 4"
                             : algorithm == "dqn"
                                 ? replay
                                 : replay + ", critic: {type: value_head, in_keys: [obs, action], hidden: [32]}";
  return dir.write("agent.yaml",
                   c10::str("env: {type: task}\nmodel: {type: sequential, modules: [", before,
                            "{type: ", discrete ? "discrete" : "continuous", "_actor, in_keys: [obs], hidden: [16]",
                            actor, "}", algorithm == "ppo" ? ", {type: value_head, in_keys: [obs], hidden: [16]}" : "",
                            "]}\noptimizer: {lr: 0.01}\ntrain: {steps: 6, batch_size: 16, algorithm: {type: ",
                            algorithm, ", eval_episodes: 2, ", fields, "}}\n"));
}

Trainer trainer_of(const std::string& config, const Registry& registry, const Words& overrides = {}) {
  return Recipe(config, {.overrides = overrides}, registry).trainer({});
}

/// The modes at some observations.
at::Tensor decisions(const ModulePtr& model, const at::Tensor& obs) {
  return model->forward(TensorDict({{"obs", obs}}, {obs.size(0)})).get("action").detach();
}

/// Pays most for a choice that it forbids, and counts how often that is sent all the same.
class Forbidding : public rl::Environment {
 public:
  explicit Forbidding(int* illegal)
      : Environment(2, {{"obs", {{1}}}, {"legal", {.shape = {3}, .dtype = at::kBool}}}, {.choices = 3}),
        illegal_(illegal) {}

  TensorDict reset(std::span<const rl::Start> /*starts*/) override { return shown(); }
  TensorDict step(const TensorDict& td) override {
    const at::Tensor is_illegal = td.get("action").eq(time_++ % 3);
    *illegal_ += is_illegal.sum().item<int>();
    return shown()
        .set("reward", is_illegal.to(at::kFloat))
        .set("terminated", at::ones({2}, at::kBool))
        .set("truncated", at::zeros({2}, at::kBool));
  }

 private:
  TensorDict shown() const {
    return TensorDict({{"obs", at::ones({2, 1})}, {"legal", at::arange(3).ne(time_ % 3).expand({2, 3})}}, {2});
  }

  int* illegal_;
  int64_t time_ = 0;
};

/// Batch norm, which throws at the call that empties the `fuse`.
class Fragile : public TensorDictModule {
 public:
  explicit Fragile(std::shared_ptr<int> fuse) : TensorDictModule({"obs"}, {"obs"}), fuse_(std::move(fuse)) {}

 private:
  void compute(TensorDict& td) override {
    td.set("obs", norm_(td.get("obs")));
    if (at::GradMode::is_enabled() && --*fuse_ == 0) throw std::runtime_error("the model broke");
  }

  std::shared_ptr<int> fuse_;
  torch::nn::BatchNorm1d norm_ = register_module("norm", torch::nn::BatchNorm1d(2));
};

Registry& add_fragile(Registry& registry, const std::shared_ptr<int>& fuse) {
  return registry.add_module("fragile",
                             [=](const ModuleConfig& /*config*/) { return std::make_shared<Fragile>(fuse); });
}

rl::Outcome pay_action(std::span<const float> action, std::span<float> obs) { return {.reward = action[0] * obs[0]}; }

}  // namespace

TEST_CASE("SAC finds the best action between bounds that are far from 0") {
  const TempDir dir;
  const Registry registry = with_task([] {
    return scripted({.observations = 1, .low = {290}, .high = {310}}, [](auto action, auto /*obs*/) {
      return rl::Outcome{.reward = -(action[0] - 305) * (action[0] - 305) / 25, .terminated = true};
    });
  });
  Trainer trainer = trainer_of(agent_config(dir, "sac", false), registry,
                               {"train.steps=40", "train.batch_size=64", "train.algorithm.capacity=2000",
                                "train.seed=" + std::to_string(GENERATE(0, 1, 2))});
  trainer.run();
  CHECK(std::abs(decisions(trainer.model(), at::zeros({1, 1})).item<float>() - 305) < 1);
}

TEST_CASE("shifting or scaling the actions gives the same decisions") {
  const auto [algorithm, actor] =
      GENERATE(table<std::string, std::string>({{"sac", ""},
                                                {"ppo", ""},
                                                {"ppo", ", distribution: normal"},
                                                {"ppo", ", distribution: normal, state_dependent_scale: false"}}));
  const int seed = GENERATE(0, 1);
  INFO(algorithm << actor << ", seed " << seed);
  const TempDir dir;
  // In units from -1 to 1.
  const auto learnt = [&](const std::vector<float>& low, const std::vector<float>& high) {
    const auto pay = [&](std::span<const float> action, std::span<float> obs) {
      const auto unit = [&](int k) { return (2 * action[k] - high[k] - low[k]) / (high[k] - low[k]); };
      return rl::Outcome{.reward = unit(0) * obs[0] - unit(1) * unit(1)};
    };
    Trainer trainer =
        trainer_of(agent_config(dir, algorithm, false, "", actor),
                   with_task([&] { return scripted({.observations = 1, .low = low, .high = high}, pay); }),
                   {"train.steps=3", "train.seed=" + std::to_string(seed)});
    trainer.run();
    return (2 * decisions(trainer.model(), at::linspace(-1, 1, 9).view({9, 1})) - at::tensor(high) - at::tensor(low)) /
           (at::tensor(high) - at::tensor(low));
  };
  rl::Random random(seed);
  const auto size = static_cast<float>(std::pow(10, random.uniform(-4, 4)));
  const auto shift = static_cast<float>(random.uniform(-20, 20));
  const at::Tensor plain = learnt({-1, -1}, {1, 1});
  CHECK(learnt({290, 290}, {310, 310}).allclose(plain, 0, 0.02));
  CHECK(learnt({shift * size, -1e-3F}, {(shift + 1) * size, 0}).allclose(plain, 0, 0.02));
}

TEST_CASE("PPO's ratios are 1 until the weights move, whatever differs by mode") {
  const std::string before = GENERATE("{type: dropout, in_keys: [obs], p: 0.1}, ", "{type: fragile}, ",
                                      "{type: standardize, in_keys: [obs]}, {type: gru, in_keys: [obs], state_keys: "
                                      "[h], out_keys: [obs, next.h], hidden_size: 4}, ");
  const bool discrete = GENERATE(false, true);
  const TempDir dir;
  Registry registry = with_task([=] {
    return scripted(discrete ? rl::Spaces{.observations = 2, .choices = 2}
                             : rl::Spaces{.observations = 2, .low = {-1}, .high = {1}},
                    pay_action);
  });
  Trainer trainer =
      trainer_of(agent_config(dir, "ppo", discrete, before), add_fragile(registry, std::make_shared<int>(-1)),
                 {"optimizer.lr=1e-12", "train.algorithm.clip=1e-4"});
  for (int step = 0; step < 3; ++step) {
    const Metrics metrics = trainer.step();
    CHECK(metrics.at("clip_fraction") == 0);
    CHECK(metrics.at("approx_kl") < 1e-7);
  }
  // Batch norm still follows what is seen: the second observation is constant.
  const TensorDict state = state_dict(*trainer.model());
  if (state.contains({"0", "norm"})) CHECK(state.get({"0", "norm", "running_var"})[1].item<float>() < 0.75);
}

TEST_CASE("a sensor that rests near a value and then moves is learnt from as one that rests at it") {
  const auto [rest, noise] = GENERATE(table<float, float>({{0, 1e-16F}, {0, 1e-6F}, {5, 1e-6F}}));
  Standardize standardize("x", "z");
  at::manual_seed(0);
  standardize.observe(TensorDict({{"x", rest + noise * at::randn({600})}}, {600}));
  const at::Tensor z =
      standardize.forward(TensorDict({{"x", at::tensor({rest + 0.5F, rest + 2 * noise})}}, {2})).get("z");
  CHECK(z.allclose(at::tensor({0.5F, 2.F}), 0.15));

  const std::string algorithm = GENERATE("ppo", "dqn");
  const TempDir dir;
  int frames = 0;
  rl::Random random(0);
  const auto step = [&](std::span<const float> action, std::span<float> obs) {
    const bool is_right = (action[0] == 1) == (obs[1] > rest);
    obs[1] = rest + static_cast<float>(random.uniform(-1, 1)) * (++frames > 600 ? 1 : noise);
    return rl::Outcome{.reward = is_right && frames > 600 ? 1.F : 0.F};
  };
  // One episode, so that no reset moves the sensor.
  class Resting : public Scripted {
   public:
    Resting(const Step& step, float rest) : Scripted({.observations = 2, .choices = 2}, step), rest_(rest) {}
    void reset(std::uint64_t seed, std::span<float> obs) override {
      Scripted::reset(seed, obs);
      obs[1] = rest_;
    }

   private:
    float rest_;
  };
  const Registry registry = with_task([&] {
    return rl::make_environment([&] { return std::make_unique<Resting>(step, rest); }, {.count = 2, .max_steps = 100});
  });
  Trainer trainer = trainer_of(agent_config(dir, algorithm, true, "{type: standardize, in_keys: [obs]}, "), registry,
                               {"train.steps=60", "train.algorithm.gamma=0"});
  CHECK(trainer.run().at("return") > 80);
}

TEST_CASE("a choice that the environment forbids is never sent, though the actor does not list the mask") {
  const std::string algorithm = GENERATE("ppo", "dqn");
  const TempDir dir;
  int illegal = 0;
  const Registry registry = with_task([&] { return std::make_shared<Forbidding>(&illegal); });
  REQUIRE(cli({"train", agent_config(dir, algorithm, true), "--out", dir / "run"}, registry).err.empty());
  const TensorDict each({{"obs", at::ones({3, 1})}, {"legal", at::eye(3).to(at::kBool)}}, {3});
  CHECK(load_pipeline(dir / "run")->forward(each).get("action").equal(at::arange(3)));

  const auto make = [&] { return std::make_shared<Forbidding>(&illegal); };
  const ModulePtr model = parse_module(
      "{type: sequential, modules: [{type: discrete_actor, in_keys: [obs], actions: 3}, {type: value_head, in_keys: "
      "[obs]}]}",
      make()->specs());
  const TrainOptions train{.steps = 2, .batch_size = 16};
  const Metrics metrics = Trainer(algorithm == "ppo" ? rl::make_ppo(model, make, {.rollout = 16}, train)
                                                     : rl::make_dqn(model, make, {}, train),
                                  train)
                              .run();
  if (algorithm == "ppo") CHECK(metrics.at("entropy") <= std::log(2) + 1e-6);
  CHECK_ERROR(Error, "is not allowed now", rl::Collector(make(), always(at::scalar_tensor(1, at::kLong))).collect(3));
  CHECK(illegal == 0);
}

TEST_CASE("slow simulators that share a global stay on one thread") {
  const int threads = at::get_num_threads();
  const auto restore = c10::make_scope_exit([&] { at::set_num_threads(threads); });
  at::set_num_threads(2);
  std::atomic<int> elsewhere = 0;
  const auto slowly = [&, caller = std::this_thread::get_id()](auto /*action*/, auto /*obs*/) {
    std::this_thread::sleep_for(std::chrono::microseconds(200));
    elsewhere += std::this_thread::get_id() == caller ? 0 : 1;
    return rl::Outcome{};
  };
  rl::Collector(scripted({.observations = 1, .choices = 2}, slowly), always(at::scalar_tensor(0, at::kLong)))
      .collect(20);
  CHECK(elsewhere == 0);
}

TEST_CASE(
    "a failure in an agent's simulator, model or files loses no finished step, and resuming ends as if unbroken") {
  const std::string algorithm = GENERATE("ppo", "sac", "dqn");
  const TempDir dir;
  const auto in_simulator = std::make_shared<int>(-1);
  const auto in_model = std::make_shared<int>(-1);
  const bool discrete = algorithm == "dqn";
  Registry registry = with_task([=] {
    return scripted(
        discrete ? rl::Spaces{.observations = 2, .choices = 2} : rl::Spaces{.observations = 2, .low = {0}, .high = {3}},
        [=](auto action, auto obs) {
          if (--*in_simulator == 0) throw std::runtime_error("the simulator broke");
          return pay_action(action, obs);
        });
  });
  const Recipe recipe(agent_config(dir, algorithm, discrete, "{type: standardize, in_keys: [obs]}, {type: fragile}, "),
                      {.overrides = {"train.algorithm.normalize_reward=true", "train.checkpoint_every=0"}},
                      add_fragile(registry, in_model));
  recipe.trainer({.out = dir / "whole"}).run();

  rl::Random random(algorithm[0]);
  for (int trial = 0; trial < 6; ++trial) {
    const std::filesystem::path run = dir / std::to_string(trial);
    const int64_t finished = 1 + random.below(5);
    INFO(algorithm << ", trial " << trial << ", after step " << finished);
    {
      Trainer trainer = recipe.trainer({.out = run});
      for (int64_t step = 0; step < finished; ++step) trainer.step();
      if (trial % 3 == 2) {
        // A folder is in the checkpoint's place.
        std::filesystem::create_directories(run / "checkpoint.safetensors" / "in the way");
        CHECK_THROWS(trainer.save());
        std::filesystem::remove_all(run / "checkpoint.safetensors");
        trainer.save();
      } else {
        *(trial % 3 == 0 ? in_simulator : in_model) = static_cast<int>(1 + random.below(trial % 3 == 0 ? 32 : 8));
        CHECK_THROWS_WITH(trainer.step(), Catch::Matchers::ContainsSubstring("broke"));
      }
      CHECK(saved_step(run) == finished);
      // The same trainer may go on, or a new one.
      if (trial >= 3) trainer.run();
    }
    recipe.trainer({.out = run, .resume = true}).run();
    check_same_run(dir / "whole", run);
  }
}

TEST_CASE("an agent's weights do not decay unless it is asked for") {
  const std::string algorithm = GENERATE("ppo", "sac", "dqn");
  const TempDir dir;
  const Registry registry = with_task([&] {
    return scripted(algorithm == "dqn" ? rl::Spaces{.observations = 1, .choices = 2}
                                       : rl::Spaces{.observations = 1, .low = {0}, .high = {1}},
                    pay_action);
  });
  const auto weights = [&](const std::string& decay) {
    Trainer trainer = trainer_of(agent_config(dir, algorithm, algorithm == "dqn"), registry,
                                 {"train.steps=2", "optimizer.weight_decay=" + decay});
    trainer.run();
    return state_dict(*trainer.model());
  };
  CHECK(equal(weights("null"), weights("0")));
  CHECK_FALSE(equal(weights("null"), weights("0.01")));
}

TEST_CASE("a size that an agent cannot meet is refused at once, by its field") {
  const auto check = [](const std::string& sample, Words overrides, const std::string& cause) {
    overrides.insert(overrides.begin(), {"check", "configs/" + sample + ".yaml"});
    check_refused(cli(overrides), cause);
  };
  check("ppo_cart_pole", {"train.algorithm.eval_episodes=200000000"}, "eval_episodes");
  check("ppo_pendulum", {"env.count=200000", "train.algorithm.rollout=100000"}, "env.count");
  check("sac_pendulum", {"train.algorithm.capacity=1000000000000"}, "train.algorithm.capacity");
  check("dqn_cart_pole", {"train.algorithm.rounds=1000000000"}, "train.algorithm.rounds");

  // A terabyte in all.
  struct Heavy : Scripted {
    Heavy() : Scripted({.observations = 1, .choices = 2}, pay_action) {}
    std::vector<char> memory = std::vector<char>(1 << 20, 1);
  };
  int made = 0;
  const auto make = [&] {
    if (++made > 1000) throw std::runtime_error("it went on");
    return std::make_unique<Heavy>();
  };
  CHECK_ERROR(ConfigError, "count of 1000000 instances", rl::make_environment(make, {.count = 1'000'000}));
}

}  // namespace tensordict::testing::agent_defaults_test
