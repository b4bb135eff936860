// Agents from their configs.

#include <tensordict/core/ops.h>
#include <tensordict/models/config/document.h>
#include <tensordict/models/model/weights/checkpoint.h>
#include <tensordict/models/recipe.h>
#include <tensordict/models/rl.h>
#include <tensordict/nn/state.h>

#include <catch2/catch_approx.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <fstream>

#include "tools/process.h"
#include "tools/training.h"

namespace tensordict::testing::agent_runs_test {

using Catch::Matchers::ContainsSubstring;

namespace {

/// Six short steps of a sample, with everything that has a state.
Arguments short_run(const std::string& sample) {
  const Arguments common{"train",
                         "configs/" + sample + ".yaml",
                         "train.batch_size=16",
                         "train.checkpoint_every=2",
                         "train.algorithm.normalize_reward=true",
                         "train.algorithm.eval_episodes=3",
                         "env.count=2",
                         "env.max_steps=45",
                         "train.frames=380",
                         "train.algorithm.rollout=32"};
  if (sample.starts_with("ppo")) return common + Arguments{"train.algorithm.epochs=2"};
  return common + Arguments{"train.algorithm.rounds=1",           "train.algorithm.warmup=64",
                            "train.algorithm.updates=5",          "train.algorithm.capacity=150",
                            "train.algorithm.priority_alpha=0.5", "train.algorithm.n_step=3",
                            "train.algorithm.target_every=4"};
}

/// Pays for a push near its bounds' upper ends. Its reward is NaN once `*fuse` has run out.
class Lever : public rl::Simulator {
 public:
  Lever(std::shared_ptr<int> fuse, rl::Spaces spaces) : fuse_(std::move(fuse)), spaces_(std::move(spaces)) {}

  rl::Spaces spaces() const override { return spaces_; }
  void reset(std::uint64_t /*seed*/, std::span<float> obs) override { obs[0] = 1; }
  rl::Outcome step(std::span<const float> action, std::span<float> obs) override {
    obs[0] = 1;
    return {.reward = --*fuse_ == 0 ? NAN : action[0] + action[1]};
  }

 private:
  std::shared_ptr<int> fuse_;
  rl::Spaces spaces_;
};

Registry with_lever(const std::shared_ptr<int>& fuse, const std::vector<float>& low = {-3, 10},
                    const std::vector<float>& high = {0.5, 20}) {
  const rl::Spaces spaces{.observations = 1, .low = low, .high = high};
  return Registry::builtin().add<rl::Environment>("lever", [=](const Config& /*config*/) {
    return rl::make_environment([=] { return std::make_unique<Lever>(fuse, spaces); }, {.count = 2, .max_steps = 5});
  });
}

}  // namespace

TEST_CASE("an agent that is stopped and resumed ends bit for bit as an unbroken one") {
  const std::string sample = GENERATE("ppo_cart_pole", "ppo_pendulum", "sac_pendulum", "dqn_cart_pole");
  INFO(sample);
  const TempDir dir;
  const Arguments train = short_run(sample);
  REQUIRE(cli(train + Arguments{"--out", dir / "whole"}).err.empty());
  const Recipe recipe(train[1], {.overrides = {train.begin() + 2, train.end()}});
  for (const int64_t stop : {1, 3, 5, 6}) {
    recipe.trainer({.out = dir / "broken", .resume = true}).run([&](int64_t step, const Metrics&) {
      return step < stop;
    });
    REQUIRE(saved_step(dir / "broken") == stop);
  }
  check_same_run(dir / "whole", dir / "broken");

  const nlohmann::json summary = read_summary(dir / "whole");
  CHECK(summary["frames"] == 384);
  CHECK(summary["updates"] == (sample.starts_with("ppo") ? 48 : 25));
  CHECK(summary["seconds"] > 0);
  CHECK_THAT(read_text(dir / "whole/loss.svg"), ContainsSubstring(">return<") && ContainsSubstring(">value_loss"));
  // An evaluation plays the same episodes, in any number of instances.
  const auto scored = nlohmann::json::parse(cli({"eval", dir / "whole", "env.count=1", "--json"}).out);
  CHECK(scored["return"].get<double>() == Catch::Approx(summary["return"].get<double>()).epsilon(1e-3));
  CHECK(cli({"train", dir / "whole", "--extend", "1"}).err.empty());
  CHECK(read_summary(dir / "whole")["frames"] == 448);
}

TEST_CASE("a run resumes when what its config names has moved, and not when that has changed") {
  namespace fs = std::filesystem;
  const bool is_folder = GENERATE(false, true);
  const bool has_record = GENERATE(true, false);
  CAPTURE(is_folder, has_record);
  const TempDir dir;
  const Registry registry = Registry::builtin().add<rl::Environment>("level", [](const Config& config) {
    config.get<fs::path>("path");
    std::ofstream(config.get<fs::path>("log"), std::ios::app).flush();
    return Registry::builtin().make<rl::Environment>(tensordict::detail::parse_config("type: pendulum", "env.yaml"));
  });
  const auto level = [&](const std::string& place, const std::string& text) {
    fs::create_directories(dir / place / "maps");
    dir.write(place + "/maps/level.txt", text);
    return "env.path=" + (dir / place / (is_folder ? "maps" : "maps/level.txt")).string();
  };
  const auto extend = [&](const std::string& path) {
    return cli({"train", dir / "run", "--extend", "1", path}, registry);
  };
  const Arguments where{"env={type: level, log: " + (dir / "log").string() + "}", level("a", "walls"), "--out",
                        dir / "run"};
  REQUIRE(cli(short_run("ppo_pendulum") + where, registry).status == 0);
  if (!has_record) {
    auto saved = tensordict::detail::read_checkpoint(dir / "run/checkpoint.safetensors");
    saved.files.clear();
    saved.tensors = saved.tensors.clone();
    tensordict::detail::write_checkpoint(saved, dir / "run/checkpoint.safetensors");
  }
  check_refused(extend(level("b", "halls")), "is not what the run was trained on");
  CHECK(saved_step(dir / "run") == 12);

  fs::remove_all(dir / "a");
  std::string said;
  const OpenOptions moved{.overrides = {level("c", "walls")}, .warn = [&](const std::string& text) { said += text; }};
  Recipe(dir / "run", moved, registry).trainer({.out = dir / "run", .extend = 1}).run();
  CHECK((said.find("no record") == std::string::npos) == has_record);
  // What the run itself writes to is none of its inputs.
  dir.write("log", "episodes");
  CHECK(extend(level("d", "walls")).err.empty());
  CHECK(saved_step(dir / "run") == 14);
  if (!is_folder) check_refused(extend(level("d", "halls")), "env.path");
}

TEST_CASE("a run opens without its environment, and keeps its actions within each one's bounds") {
  const TempDir dir;
  const std::string sample = GENERATE("ppo_pendulum", "sac_pendulum");
  // The elements may share either bound, or both.
  const std::vector<float> low{-3, GENERATE(-3.F, -1.F)};
  const std::vector<float> high{0.5, GENERATE(0.5F, 20.F)};
  const Arguments train = short_run(sample) + Arguments{"env={type: lever}", "--out", dir / "run"};
  REQUIRE(cli(train, with_lever(std::make_shared<int>(-1), low, high)).err.empty());
  CHECK(cli({"check", dir / "run"}).status == 0);
  CHECK(cli({"profile", dir / "run", "--repeats", "3"}).status == 0);
  const auto compared = cli({"compare", dir / "run", dir / "run", "--output", dir / "both.svg"});
  REQUIRE(compared.status == 0);
  CHECK_THAT(compared.out, ContainsSubstring("return") && !ContainsSubstring("val_loss"));
  CHECK_THAT(read_text(dir / "both.svg"), ContainsSubstring("middle\">frames<") && !ContainsSubstring(">step<"));
  const at::Tensor action =
      load_pipeline(dir / "run")->forward(TensorDict({{"obs", at::randn({500, 1}) * 1e4}}, {500})).get("action");
  CHECK(action.amin(0).ge(at::tensor(low)).all().item<bool>());
  CHECK(action.amax(0).le(at::tensor(high)).all().item<bool>());
  CHECK((action.eq(-3) | action.eq(0.5)).any().item<bool>());
}

TEST_CASE("a config's loss replaces an agent's own") {
  const auto trained = [](const std::string& sample, const Arguments& more) {
    const Arguments train = short_run(sample) + more;
    Trainer trainer = Recipe(train[1], {.overrides = {train.begin() + 2, train.end()}}).trainer({});
    const Metrics metrics = trainer.run();
    return std::pair(state_dict(*trainer.model()), metrics);
  };
  const std::string field = "train.algorithm.";
  CHECK(equal(trained("ppo_pendulum", {field + "loss={type: ppo_loss, clip: 0.01}"}).first,
              trained("ppo_pendulum", {field + "clip=0.01"}).first));
  CHECK(equal(trained("sac_pendulum",
                      {field + "critic_loss={type: sac_critic_loss}", field + "actor_loss={type: sac_actor_loss}"})
                  .first,
              trained("sac_pendulum", {}).first));
  const TensorDict huber = trained("dqn_cart_pole", {}).first;
  CHECK(equal(trained("dqn_cart_pole", {field + "loss={type: dqn_loss}"}).first, huber));
  CHECK_FALSE(
      allclose(trained("dqn_cart_pole", {field + "loss={type: mse, in_keys: [q_value, q_target]}"}).first, huber));

  const Metrics logged = trained("ppo_pendulum", {field + "loss={type: weighted_sum, terms: [{type: ppo_loss}, {type: "
                                                          "mean, name: spread, in_keys: [scale], weight: 2}]}"})
                             .second;
  CHECK(logged.at("loss") == Catch::Approx(logged.at("ppo_loss") + 2 * logged.at("spread")));
  check_refused(cli({"check", "configs/ppo_pendulum.yaml", field + "clip=0.1", field + "loss={type: ppo_loss}"}),
                "give them to it");
  check_refused(cli({"check", "configs/dqn_cart_pole.yaml", field + "loss={type: ppo_loss}"}), "old_log_prob");
}

TEST_CASE("weights from before an actor had units give the actions that they gave") {
  const ModulePtr model = load_pipeline("configs/ppo_pendulum.yaml");
  const TensorDict rows({{"obs", at::randn({5, 3})}}, {5});
  const TensorDict stretched = model->forward(rows.copy());
  load_state_dict(*model, state_dict(*model).exclude({{"actor", "units"}}));
  const Keys normal{"loc", "scale"};
  CHECK(allclose(model->forward(rows.copy()).select(normal),
                 stretched.select(normal).apply([](const at::Tensor& x) { return x / 2; })));
}

TEST_CASE("an agent's config opens with the inputs and the actions of its environment") {
  const Model model = open_model("configs/sac_pendulum.yaml");
  CHECK((model.inputs == Specs{{"obs", {{3}}}}));
  const at::Tensor action =
      model.module->forward(TensorDict({{"obs", at::randn({500, 3}) * 1e4}}, {500})).get("action");
  CHECK(action.sizes() == at::IntArrayRef{500, 1});
  CHECK(action.abs().max().item<float>() == 2);
}

TEST_CASE("a simulator's NaN is named, and the steps before it resume") {
  const TempDir dir;
  const Arguments train = short_run("ppo_pendulum") + Arguments{"env={type: lever}", "--resume", "--out"};
  const Registry registry = with_lever(std::make_shared<int>(202));
  const CliResult failed = cli(train + Arguments{dir / "broken"}, registry);
  check_refused(failed, "frame 200");
  CHECK_THAT(failed.err, ContainsSubstring("instance 1"));
  CHECK(saved_step(dir / "broken") == 3);
  for (const char* run : {"broken", "whole"}) REQUIRE(cli(train + Arguments{dir / run}, registry).err.empty());
  check_same_run(dir / "whole", dir / "broken");
}

TEST_CASE("run reads a recurrent policy's state from its input, and a state that is lost gets a warning") {
  const TempDir dir;
  const auto model = [](const std::string& state) {
    return "model.modules=[{type: gru, in_keys: [obs], state_keys: [h], out_keys: [x, " + state +
           "], hidden_size: 4}, {type: discrete_actor, in_keys: [x]}, {type: value_head, in_keys: [x]}]";
  };
  std::string said;
  const Warn warn = [&](const std::string& warning) { said += warning; };
  Recipe("configs/ppo_cart_pole.yaml", {.overrides = {model("h2")}, .warn = warn}).check();
  CHECK_THAT(said, ContainsSubstring("write the new one to \"next.h\""));
  REQUIRE(cli(short_run("ppo_cart_pole") + Arguments{model("next.h"), "--out", dir / "run"}).err.empty());

  const TensorDict inputs({{"obs", at::randn({5, 4})}, {"h", at::randn({5, 1, 4})}}, {5});
  save(inputs, dir / "in.safetensors");
  const at::Tensor expected = load_pipeline(dir / "run")->forward(inputs.copy()).get("value");
  for (const Arguments& more : {Arguments{}, Arguments{"--compiled"}}) {
    const std::string out = dir / (std::to_string(more.size()) + ".safetensors");
    REQUIRE(cli(Arguments{"run", dir / "run", "--input", dir / "in.safetensors", "--output", out} + more).status == 0);
    CHECK(load(out).get("value").allclose(expected, 1e-4, 1e-5));
  }
}

TEST_CASE("check refuses an agent that does not fit its environment or its options") {
  const auto check = [](const std::string& sample, const Arguments& overrides, const std::string& cause) {
    check_refused(cli(Arguments{"check", "configs/" + sample + ".yaml"} + overrides), cause);
  };
  check("dqn_cart_pole", {"env.type=pendulum"}, "DQN needs discrete actions");
  check("sac_pendulum", {"env.type=cart_pole"}, "SAC needs continuous actions");
  check("ppo_pendulum", {"env.type=cart_pole"}, "use a discrete_actor");
  check("ppo_cart_pole", {"env.type=pendulum"}, "use a continuous_actor");
  check("dqn_cart_pole", {"model.actions=3"}, "\"logits\" has a width of 3, but 2 is needed");
  check("ppo_pendulum", {"model.modules.1.actions=2"}, "\"loc\" has a width of 2, but 1 is needed");
  check("ppo_pendulum", {"model.modules.2.out_keys=[v]"}, "must write \"value\"");
  check("ppo_pendulum", {"model.modules.1.low=[0, 1]"}, "low has 2 numbers");
  check("ppo_pendulum", {"model.modules.1.state_dependent_scale=true", "model.modules.1.initial_scale=2"},
        "needs state_dependent_scale: false");
  check("ppo_pendulum", {"train.algorithm.gamma=2"}, "train.algorithm.gamma=2");
  check("ppo_pendulum", {"train.algorithm.epoch=2"}, "epochs");
  check("ppo_pendulum", {"train.steps=2"}, "give steps or frames");
  check("ppo_pendulum", {"train.precision=bfloat16"}, "float32");
  check("sac_pendulum", {"model.distribution=normal"}, "tanh_normal");
  check("sac_pendulum", {"model.high=3"}, "beyond the environment's");
  check("ppo_pendulum", {"model.modules.1.high=3"}, "beyond the environment's");
  check("sac_pendulum", {"train.algorithm.critic.in_keys=[obs]"}, "must read \"action\"");
  check("actor_critic", {"train.steps=null", "train.frames=100"}, "does not act");
}

#ifdef TENSORDICT_MPIEXEC
TEST_CASE("PPO's ranks collect different experience, share what they learn, and resume exactly") {
  const TempDir dir;
  const Arguments two{TENSORDICT_MPIEXEC, "-n", "2", TENSORDICT_PROGRAM};
  const Arguments train =
      short_run("ppo_pendulum") + Arguments{"train.frames=null", "train.steps=2", "optimizer.schedule=constant"};
  const auto run = [&](const Arguments& arguments) { return Process(two + arguments, dir / "log").end(0); };
  REQUIRE(run(train + Arguments{"train.steps=4", "--out", dir / "whole"}) == 0);
  REQUIRE(run(train + Arguments{"--out", dir / "broken"}) == 0);
  check_refused(cli({"train", dir / "broken", "--extend", "2"}), "acted on 2 ranks");
  REQUIRE(run({"train", dir / "broken", "--extend", "2", "--resume"}) == 0);
  // Resuming gives every rank the leader's weights, so this holds only if they had been equal all along.
  const TensorDict saved = load(dir / "whole/checkpoint.safetensors");
  CHECK(equal(saved, load(dir / "broken/checkpoint.safetensors")));

  const auto seen_by = [&](const char* rank) { return saved.get({"experience", rank, "collector", "inputs", "obs"}); };
  CHECK_FALSE(seen_by("0").allclose(seen_by("1")));
  CHECK(saved.get({"model", "normalize", "count"}).eq(512).all().item<bool>());
  CHECK(read_summary(dir / "whole")["frames"] == 512);

  CHECK(run(short_run("sac_pendulum") + Arguments{"--out", dir / "sac"}) != 0);
  CHECK_THAT(read_text(dir / "log"), ContainsSubstring("does not support several ranks"));
}
#endif

}  // namespace tensordict::testing::agent_runs_test
