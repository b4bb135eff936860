// Agents with users' own models and losses, and the statistics that they keep.

#include <tensordict/core/ops.h>
#include <tensordict/nn/make_module.h>
#include <tensordict/nn/sequential.h>
#include <tensordict/nn/state.h>

#include <catch2/catch_approx.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "agent_parts.h"
#include "support/errors.h"

namespace tensordict::agents_test {
namespace {

using namespace testing;

/// The first observation tells which action the fourth step pays for.
class Cue : public rl::Simulator {
 public:
  rl::Spaces spaces() const override { return {.observations = 2, .choices = 2}; }
  void reset(std::uint64_t seed, std::span<float> obs) override {
    cue_ = static_cast<float>(seed % 2);
    obs[0] = 2 * cue_ - 1;
    obs[1] = time_ = 0;
  }
  rl::Outcome step(std::span<const float> action, std::span<float> obs) override {
    obs[0] = 0;
    obs[1] = ++time_ / 4;
    return {.reward = time_ == 4 && action[0] == cue_ ? 1.F : 0.F, .terminated = time_ == 4};
  }

 private:
  float cue_ = 0;
  float time_ = 0;
};

}  // namespace

TEST_CASE("SAC's actor loss does not reach the weights of a trunk through the critics that share it") {
  const bool shares_module = GENERATE(false, true);
  const ModulePtr trunk =
      parse_module("{type: linear, in_keys: [obs], out_keys: [x], out_features: 4}", {{"obs", {{3}}}});
  const ModulePtr actor = steps_of(kPusher + "}");
  const ModulePtr head = parse_module("{type: value_head, in_keys: [x, action]}", {{"x", {{4}}}, {"action", {{2}}}});
  const ModulePtr critic = shares_module ? std::make_shared<SequentialTensorDict>(trunk, head) : head;
  const TensorDict before = state_dict(*trunk).clone();
  const TensorDict actor_before = state_dict(*actor).clone();
  // The critics' own loss is flat.
  const ModulePtr flat = make_module([](const at::Tensor& value) { return value * 0; }, {"q_value"}, {"loss"});
  const auto sac = rl::make_sac(std::make_shared<SequentialTensorDict>(trunk, actor), {critic}, noise(false),
                                {.off_policy = kReplay, .critic_loss = flat}, {});
  for (const int64_t index : {0, 1}) take_step(*sac, index);
  CHECK(equal(state_dict(*trunk), before));
  CHECK_FALSE(equal(state_dict(*actor), actor_before));
}

TEST_CASE("a model that does not act as its algorithm assumes is refused") {
  const TrainOptions train{.steps = 1};
  const ModulePtr greedy = steps_of(kPusher + ", interaction: mode}," + kCritic);
  CHECK_ERROR(ConfigError, "learns from samples", Trainer(rl::make_ppo(greedy, noise(false), {}, train), train));

  const auto unsquashed = [](const at::Tensor& x) { return std::tuple(x, x.exp(), x); };
  const auto model =
      std::make_shared<SequentialTensorDict>(steps_of("{type: linear, in_keys: [obs], out_keys: [x], out_features: 2}"),
                                             make_module(unsquashed, {"x"}, {"loc", "scale", "action"}));
  const ModulePtr critic = parse_module("{type: value_head, in_keys: [action]}", {{"action", {{2}}}});
  CHECK_ERROR(ConfigError, "the tanh of its sample",
              Trainer(rl::make_sac(model, {critic}, noise(false), {}, train), train));
}

TEST_CASE("a loss of a user's own is minimised, with its weights, and logged") {
  /// Draws the first logit toward 3, and its own weight toward -1.
  class Pull : public TensorDictModule {
   public:
    Pull() : TensorDictModule({"logits"}, Keys{Key("loss"), Key("first")}) {}
    at::Tensor weight = register_parameter("weight", at::zeros({1}));

   private:
    void compute(TensorDict& td) override {
      td.set("first", td.get("logits").select(-1, 0));
      td.set("loss", (td.get("first") - 3).square() + (weight + 1).square());
    }
  };
  at::manual_seed(0);
  const bool is_ppo = GENERATE(true, false);
  const TrainOptions train{.steps = 40, .batch_size = 8, .optimizer = {.lr = 0.05}};
  const auto make = [&](const ModulePtr& loss) {
    const ModulePtr model = steps_of(kChooser + kCritic);
    rl::OffPolicyOptions replay = kReplay;
    replay.updates = 5;
    return is_ppo ? rl::make_ppo(model, noise(true), {.rollout = 8, .epochs = 3, .loss = loss}, train)
                  : rl::make_dqn(model, noise(true), {.off_policy = replay, .loss = loss}, train);
  };
  const auto loss = std::make_shared<Pull>();
  const auto agent = make(loss);
  CHECK(Trainer(agent, train).run().at("first") == Catch::Approx(3).margin(0.1));
  CHECK(loss->weight.item<float>() == Catch::Approx(-1).margin(0.1));
  const auto loaded = std::make_shared<Pull>();
  make(loaded)->load_state(agent->state());
  CHECK(loaded->weight.equal(loss->weight));
  CHECK_ERROR(ConfigError, "the loss reads \"logit\"",
              make(make_module([](const at::Tensor& x) { return x; }, {"logit"}, {"loss"})));
}

TEST_CASE("a recurrent policy solves a task that needs memory, and an MLP does not") {
  const auto seed = GENERATE(0, 1, 2);
  const auto trained_return = [&](const std::string& trunk) {
    at::manual_seed(seed);
    const ModulePtr model =
        steps_of(trunk + ", {type: discrete_actor, in_keys: [x], actions: 2}, {type: value_head, in_keys: [x]}",
                 {{"obs", {{2}}}});
    const auto cues = [] { return rl::make_environment([] { return std::make_unique<Cue>(); }, {.count = 32}); };
    const TrainOptions train{.steps = 12, .batch_size = 128, .seed = seed, .optimizer = {.lr = 0.02}};
    return Trainer(rl::make_ppo(model, cues, {.rollout = 8, .epochs = 2}, train), train).run().at("return");
  };
  CHECK(trained_return(
            "{type: lstm, in_keys: [obs], state_keys: [h, c], out_keys: [x, next.h, next.c], hidden_size: 16}") == 1);
  CHECK(trained_return("{type: mlp, in_keys: [obs], out_keys: [x], hidden: [16], out_features: 16}") < 0.6);
}

TEST_CASE("batches of one row and a constant observation leave everything finite") {
  const ModulePtr model = steps_of(kStandardize + kChooser + kCritic);
  const auto one = [] { return rl::make_environment([] { return std::make_unique<Noise>(true); }); };
  const TrainOptions train{.steps = 5, .batch_size = 1};
  const Metrics metrics =
      Trainer(rl::make_ppo(model, one, {.rollout = 1, .normalize_reward = true}, train), train).run();
  for (const auto& [name, value] : metrics) CHECK(std::isfinite(value));
  CHECK(state_dict(*model).get({"0", "count"}).eq(5).all().item<bool>());
  CHECK(state_dict(*model).get({"0", "variance"})[2].item<double>() == 0);
}

TEST_CASE("after each step of many rounds, the statistics are those of all that was seen") {
  const ModulePtr model = steps_of(kStandardize + kChooser);
  const auto dqn = rl::make_dqn(model, noise(true), {.off_policy = {.rounds = 30, .warmup = 10, .capacity = 200}}, {});
  for (int64_t index = 0; index < 2; ++index) take_step(*dqn, index);
  CHECK(state_dict(*model).get({"0", "count"}).eq(120).all().item<bool>());
  const at::Tensor seen = dqn->state().get({"experience", "0", "memory", "rows", "obs"});
  CHECK(state_dict(*model).get({"0", "mean"}).allclose(seen.to(at::kDouble).mean(0)));
}

TEST_CASE("evaluating changes neither the statistics nor the environments nor later samples") {
  const auto state_after = [](int64_t eval_every) {
    at::manual_seed(0);
    const TrainOptions train{.steps = 4, .batch_size = 8, .eval_every = eval_every};
    const auto ppo = rl::make_ppo(steps_of(kStandardize + kChooser + kCritic), noise(true),
                                  {.rollout = 8, .normalize_reward = true, .eval_episodes = 5}, train);
    Trainer(ppo, train).run();
    return ppo->state().set("model", state_dict(*ppo->model()));
  };
  CHECK(equal(state_after(1), state_after(0)));
}

}  // namespace tensordict::agents_test
