// Several agents that share a policy, and come and go.

#include <tensordict/core/ops.h>
#include <tensordict/models/fitted.h>
#include <tensordict/nn/distributions.h>
#include <tensordict/nn/make_module.h>
#include <tensordict/nn/state.h>

#include <catch2/catch_approx.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <cmath>

#include "acting.h"
#include "agent_parts.h"
#include "support/errors.h"

namespace tensordict::teams_test {
namespace {

using namespace testing;

const Specs kCrowdSpecs{{"obs", {{2}}}, {"legal", {{3}, at::kBool}}};

/// When an agent is in an episode. One is there from the start, one may come late, and one may never come.
struct Stay {
  Stay(int64_t episode, int64_t agent)
      : first(agent == 0 ? 0 : (episode + agent) % 3),
        end(agent == 2 && episode % 4 == 0 ? first : 2 + (episode + 2 * agent) % 3 + first / 2),
        is_cut((episode / 3 + agent / 2) % 2 == 0) {}

  bool has(int64_t time) const { return time >= first && time < end; }

  int64_t first;
  int64_t end;
  bool is_cut;
};

float crowd_obs(int64_t episode, int64_t agent, int64_t time) {
  return std::sin(1.F + episode + 5 * agent + 17 * time);
}

/// Two instances of three agents that keep to their Stay. All that concerns the absent is `garbage`.
class Crowd : public rl::Environment {
 public:
  explicit Crowd(float garbage = NAN, rl::ActionSpace actions = {.choices = 3}, const Specs& specs = kCrowdSpecs)
      : Environment(2, specs, std::move(actions), 3), garbage_(garbage) {}

  TensorDict reset(std::span<const rl::Start> starts) override {
    for (const auto& [i, seed] : starts) {
      clocks_[i][0] = static_cast<int64_t>(seed % 12);
      clocks_[i][1] = 0;
      episodes[i].push_back(static_cast<int64_t>(seed % 12));
    }
    return show(at::zeros({2, 3}));
  }
  TensorDict step(const TensorDict& td) override {
    clocks_.select(1, 1) += 1;
    at::Tensor pay = at::zeros({2, 3});
    for (const auto& leaf : actions().leaves()) pay += td.get(leaf.key).reshape({2, 3, -1}).sum(-1);
    TensorDict shown = show(pay);
    if (spoil) spoil(shown);
    return shown;
  }
  TensorDict state() const override { return TensorDict({{"clocks", clocks_}}, {}); }
  bool load_state(const TensorDict& state) override { return clocks_.copy_(state.get("clocks")).defined(); }

  std::array<std::vector<int64_t>, 2> episodes;  // that each instance began
  std::function<void(TensorDict&)> spoil;

 private:
  TensorDict show(const at::Tensor& pay) const {
    const auto flags = [&](at::IntArrayRef shape) { return at::full(shape, garbage_ > 0, at::kBool); };
    const TensorDict td({{"obs", at::full({2, 3, 2}, garbage_)},
                         {"legal", flags({2, 3, 3})},
                         {"reward", at::full({2, 3}, garbage_)},
                         {"terminated", flags({2, 3})},
                         {"truncated", flags({2, 3})},
                         {"active", flags({2, 3})}},
                        {2, 3});
    for (int64_t row = 0; row < 6; ++row) {
      const auto at = [&]<class T>(const char* key, T, int64_t width = 1) {
        return td.get(key).data_ptr<T>() + row * width;
      };
      const int64_t episode = clocks_.data_ptr<int64_t>()[row / 3 * 2];
      const int64_t time = clocks_.data_ptr<int64_t>()[row / 3 * 2 + 1];
      const Stay stay(episode, row % 3);
      *at("active", true) = stay.has(time);
      if (!stay.has(time) && !stay.has(time - 1)) continue;
      at("obs", 0.F, 2)[0] = crowd_obs(episode, row % 3, time);
      at("obs", 0.F, 2)[1] = static_cast<float>(time);
      for (int64_t k = 0; k < 3; ++k) at("legal", true, 3)[k] = k != (time + row) % 3;
      if (!stay.has(time - 1)) continue;
      *at("reward", 0.F) = pay.data_ptr<float>()[row] + static_cast<float>(time);
      *at(stay.is_cut ? "truncated" : "terminated", true) = time == stay.end;
      *at(stay.is_cut ? "terminated" : "truncated", true) = false;
    }
    return td;
  }

  float garbage_;
  at::Tensor clocks_ = at::zeros({2, 2}, at::kLong);  // each instance's episode and time
};

rl::EnvironmentFactory crowds(float garbage = NAN) {
  return [=] { return std::make_shared<Crowd>(garbage); };
}

const std::string kTeamCritic =
    "{type: flatten, in_keys: [team.obs], out_keys: [all]},"
    "{type: cast, in_keys: [team.active], out_keys: [there], dtype: float32},"
    "{type: value_head, in_keys: [x, all, there], hidden: [8], activation: tanh}";

ModulePtr crowd_model(bool recurrent, const std::string& actor = "in_keys: [x, legal], actions: 3") {
  at::manual_seed(0);
  const std::string trunk =
      recurrent ? "{type: gru, in_keys: [x], state_keys: [h], out_keys: [x, next.h], hidden_size: 4}," : "";
  return steps_of("{type: standardize, in_keys: [obs], out_keys: [x]}," + trunk + "{type: discrete_actor, " + actor +
                      "}," + kTeamCritic,
                  rl::offered_specs(Crowd()));
}

const rl::PpoOptions kCrowdPpo{.rollout = 12,
                               .epochs = 2,
                               .gamma = 0.9,
                               .lambda = 0.8,
                               .entropy_weight = 0.1,
                               .normalize_reward = true,
                               .sequence_length = 12,
                               .eval_episodes = 12};

/// Both agents see a bit, and are paid if the first shows it and the second shows the other.
class Duet : public rl::Environment {
 public:
  Duet() : Environment(32, {{"obs", {{1}}}}, {.choices = 2}, 2) {}

  TensorDict reset(std::span<const rl::Start> starts) override {
    for (const auto& [i, seed] : starts) bits_.data_ptr<float>()[i] = static_cast<float>(seed % 2);
    return show(true);
  }
  TensorDict step(const TensorDict& td) override {
    const at::Tensor right = td.get("action").eq(at::stack({bits_, 1 - bits_}, 1)).all(1, true);
    const at::Tensor all = at::ones({32, 2}, at::kBool);
    return show(false).set("reward", (right & all).to(at::kFloat)).set("terminated", all).set("truncated", ~all);
  }

 private:
  TensorDict show(bool active) const {
    return {
        {{"obs", bits_.view({32, 1, 1}).expand({32, 2, 1}) * 2 - 1}, {"active", at::full({32, 2}, active, at::kBool)}},
        {32, 2}};
  }

  at::Tensor bits_ = at::zeros({32});
};

}  // namespace

TEST_CASE("a team's steps and episodes are those of its agents' stays") {
  const auto crowd = std::make_shared<Crowd>();
  rl::Collector collector(crowd, crowd_model(true));
  const TensorDict steps = collector.collect(30);
  REQUIRE(steps.batch_size() == at::IntArrayRef{2, 3, 30});
  CHECK(steps.names() == std::vector<std::string>{"env", "agent", "time"});
  CHECK(collector.frames() == 180);
  CHECK_FALSE(steps.contains({"team", "legal"}));
  CHECK_FALSE(steps.contains("agent"));

  std::vector<rl::Episode> expected;
  std::array<int64_t, 2> played{}, times{};
  std::array<double, 2> earned{};
  for (int64_t t = 0; t < 30; ++t) {
    for (int64_t i = 0; i < 2; ++i) {
      const int64_t episode = crowd->episodes[i][played[i]];
      const int64_t time = times[i]++;
      int64_t left = 0, players = 0;
      for (int64_t agent = 0; agent < 3; ++agent) {
        const Stay stay(episode, agent);
        const TensorDict step = steps.index({i, agent, t});
        const auto is = [&](const Key& key) { return step.get(key).item<bool>(); };
        left += stay.has(time + 1) ? 1 : 0;
        players += stay.end > stay.first ? 1 : 0;
        REQUIRE(is("active") == stay.has(time));
        const auto reward = step.get({"next", "reward"}).item<float>();
        earned[i] += reward;
        if (!stay.has(time)) {
          REQUIRE((reward == 0 && is({"next", "terminated"})));
          continue;
        }
        REQUIRE(reward == step.get("action").item<float>() + time + 1);
        REQUIRE(is("is_init") == (time == stay.first));
        REQUIRE(step.get("h").eq(0).all().item<bool>() == (time == stay.first));
        REQUIRE(is({"next", "done"}) == (time + 1 == stay.end));
        REQUIRE(is({"next", "truncated"}) == (time + 1 == stay.end && stay.is_cut));
        REQUIRE(step.get({"next", "obs"})[0].item<float>() == crowd_obs(episode, agent, time + 1));
        for (int64_t other = 0; other < 3; ++other) {
          const Stay theirs(episode, other);
          const auto seen = [&](const Key& key) { return step.get(key)[other][0].item<float>(); };
          REQUIRE(step.get({"team", "active"})[other].item<bool>() == theirs.has(time));
          REQUIRE(seen({"team", "obs"}) == (theirs.has(time) ? crowd_obs(episode, other, time) : 0));
          const bool cut_together = is({"next", "truncated"}) && theirs.is_cut && theirs.has(time);
          REQUIRE(seen({"next", "team", "obs"}) ==
                  (theirs.has(time + 1) || cut_together ? crowd_obs(episode, other, time + 1) : 0));
        }
      }
      if (left > 0) continue;
      expected.push_back({std::exchange(earned[i], 0) / players, std::exchange(times[i], 0)});
      ++played[i];
    }
  }
  REQUIRE(collector.episodes().size() == expected.size());
  for (std::size_t k = 0; k < expected.size(); ++k) {
    CHECK(collector.episodes()[k].total_reward == Catch::Approx(expected[k].total_reward));
    CHECK(collector.episodes()[k].length == expected[k].length);
  }
}

TEST_CASE("a team is evaluated by the mean return of the agents that took part") {
  const int64_t limit = GENERATE(2, 100);
  Crowd crowd(NAN, {.choices = 3}, {{"obs", {{2}}}});
  const auto episodes =
      rl::evaluate(crowd, always(at::scalar_tensor(1, at::kLong)), {.episodes = 12, .max_steps = limit});
  for (int64_t episode = 0; episode < 12; ++episode) {
    double earned = 0;
    int64_t players = 0, length = 0;
    for (int64_t agent = 0; agent < 3; ++agent) {
      const Stay stay(episode, agent);
      const int64_t end = std::min(stay.end, limit);
      if (end <= stay.first) continue;
      for (int64_t time = stay.first; time < end; ++time) earned += time + 2;
      ++players;
      length = std::max(length, end);
    }
    CHECK(episodes[episode].total_reward == Catch::Approx(earned / players));
    CHECK(episodes[episode].length == length);
  }
}

TEST_CASE("PPO updates a team as it would the active steps alone") {
  const bool recurrent = GENERATE(false, true);
  const ModulePtr model = crowd_model(recurrent);
  const ModulePtr plain = model->deep_copy();
  const OptimizerOptions adam{.lr = 0.05, .weight_decay = 0, .eps = 0.05};  // whose move shows each gradient's size
  const auto ppo = rl::make_ppo(model, crowds(), kCrowdPpo, {.batch_size = 72, .optimizer = adam});
  rl::Collector twin(crowds()(), plain, {.keys = Keys{}});
  twin.load_state(ppo->state().get_tensordict({"experience", "0", "collector"}));
  const TensorDict steps = twin.collect(12).reshape({6, 12});
  const Metrics metrics = take_step(*ppo, 0);

  const at::Tensor active = steps.get("active");
  REQUIRE_FALSE(active.all().item<bool>());
  const TensorDict real = steps.index({active});
  observe(plain, real.exclude({"next"}));
  const auto run = [&] {
    std::vector<TensorDict> outputs;
    for (const TensorDict& step : steps.unbind(1)) {
      TensorDict inputs = step.exclude({"next", "action"});
      if (recurrent && !outputs.empty()) {
        inputs.set("h", outputs.back().get({"next", "h"}) * step.get("is_init").logical_not().view({-1, 1, 1}));
      }
      outputs.push_back(plain->forward(inputs));
    }
    const TensorDict all = stack(outputs, 1).index({active});
    return std::pair(Categorical(all.get("logits"), real.get("legal")), all.get("value").squeeze(1));
  };
  // The active steps of an agent follow one another, and each stay ends in `done` or with the rollout.
  const int64_t count = real.size(0);
  const at::Tensor goes_on = (~steps.get({"next", "done"}) & at::arange(12).lt(11)).index({active});
  const at::Tensor old_log_prob = run().first.log_prob(real.get("action")).detach();
  const at::Tensor value = run().second.detach();
  const at::Tensor next_value = at::where(
      goes_on, value.roll(-1), plain->forward(real.get_tensordict("next").copy()).get("value").detach().squeeze(1));
  const at::Tensor sums = real.get({"next", "reward"}).clone();
  for (int64_t k = 1; k < count; ++k) sums[k] += 0.9 * sums[k - 1] * goes_on[k - 1];
  const at::Tensor advantage =
      real.get({"next", "reward"}) / sums.std(false) - value + 0.9 * next_value * ~real.get({"next", "terminated"});
  for (int64_t k = count - 2; k >= 0; --k) advantage[k] += 0.9 * 0.8 * advantage[k + 1] * goes_on[k];
  const at::Tensor target = advantage + value;
  const at::Tensor scaled = (advantage - advantage.mean()) / advantage.std();

  Optimizer optimizer(*plain, adam);
  double value_loss = 0, entropy = 0;
  for (int epoch = 0; epoch < 2; ++epoch) {
    const auto [choice, now] = run();
    const at::Tensor ratio = (choice.log_prob(real.get("action")) - old_log_prob).exp();
    const at::Tensor error = (now - target).square().mean();
    optimizer.zero_grad();
    (0.5 * error - at::min(scaled * ratio, scaled * ratio.clamp(0.8, 1.2)).mean() - 0.1 * choice.entropy().mean())
        .backward();
    optimizer.step(TrainStep(0, 4));
    value_loss += error.item<double>() / 2;
    entropy += choice.entropy().mean().item<double>() / 2;
  }
  CHECK(allclose(state_dict(*model), state_dict(*plain), 1e-4, 1e-5));
  CHECK(metrics.at("value_loss") == Catch::Approx(value_loss).epsilon(1e-4));
  CHECK(metrics.at("entropy") == Catch::Approx(entropy).epsilon(1e-4));
  CHECK(metrics.at("explained_variance") ==
        Catch::Approx(1 - (advantage.var() / target.var()).item<double>()).margin(1e-4));
  CHECK(metrics.at("frames") == 72);
}

TEST_CASE("neither what absent agents show nor resuming changes a team's run") {
  const bool recurrent = GENERATE(false, true);
  const auto state_after = [&](float garbage, bool resumes) {
    rl::PpoOptions options = kCrowdPpo;
    options.sequence_length = 2;
    // Some of such small batches have no active row.
    const auto make = [&] { return rl::make_ppo(crowd_model(recurrent), crowds(garbage), options, {.batch_size = 2}); };
    std::shared_ptr<Algorithm> ppo = make();
    take_step(*ppo, 0);
    if (resumes) {
      const std::shared_ptr<Algorithm> earlier = std::exchange(ppo, make());
      load_state_dict(*ppo->model(), state_dict(*earlier->model()));
      ppo->load_state(through_file(earlier->state()));
    }
    at::manual_seed(1);
    const Metrics metrics = take_step(*ppo, 1);
    for (const auto& entry : metrics) REQUIRE(std::isfinite(entry.second));
    return std::tuple(ppo->state().set("model", state_dict(*ppo->model())), metrics, ppo->evaluate());
  };
  const auto [state, metrics, evaluation] = state_after(NAN, false);
  for (const bool resumes : {false, true}) {
    const auto [other_state, other_metrics, other_evaluation] = state_after(1e30F, resumes);
    CHECK(equal(other_state, state));
    CHECK(other_metrics == metrics);
    CHECK(other_evaluation == evaluation);
  }
}

TEST_CASE("PPO teaches two agents with one policy to play different parts") {
  const auto seed = GENERATE(0, 1, 2);
  at::manual_seed(seed);
  const ModulePtr model = steps_of(
      "{type: embedding, in_keys: [agent], out_keys: [part], embedding_dim: 2},"
      "{type: concat, in_keys: [obs, part], out_keys: [x]},"
      "{type: discrete_actor, in_keys: [x], hidden: [16], actions: 2}," +
          kTeamCritic,
      rl::offered_specs(Duet()));
  const TrainOptions train{.steps = 20, .batch_size = 128, .seed = seed, .optimizer = {.lr = 0.02}};
  const auto duets = [] { return std::make_shared<Duet>(); };
  CHECK(Trainer(rl::make_ppo(model, duets, {.rollout = 2, .epochs = 4}, train), train).run().at("return") == 1);
}

TEST_CASE("a team's mistakes are named") {
  const auto collect = [](const std::function<void(TensorDict&)>& spoil) {
    const auto crowd = std::make_shared<Crowd>();
    crowd->spoil = spoil;
    rl::Collector(crowd, crowd_model(false)).collect(5);
  };
  CHECK_ERROR(Error, "instance 1, agent 0: the environment says that it is no longer active",
              collect([](TensorDict& td) { td.get("active")[1][0] = false; }));
  CHECK_ERROR(Error, "instance 1, agent 0: the environment says that it is still active",
              collect([](TensorDict& td) { td.get("truncated")[1][0] = true; }));
  CHECK_ERROR(Error, "instance 1: the environment gave nan in \"obs\"",
              collect([](TensorDict& td) { td.get("obs")[1][0] = NAN; }));
  CHECK_ERROR(Error, "instance 1, agent 0: no choice is allowed",
              collect([](TensorDict& td) { td.get("legal")[1][0] = false; }));
  CHECK_ERROR(Error, "\"active\" is missing", collect([](TensorDict& td) { td = td.exclude({"active"}); }));
  CHECK_ERROR(ConfigError, "cannot be called \"team\"", rl::offered_specs(Crowd(0, {.choices = 3}, {{"team", {{2}}}})));
  CHECK_ERROR(ConfigError, "only ppo trains", rl::make_dqn(crowd_model(false), crowds(), {}, {}));
}

}  // namespace tensordict::teams_test
