// Each algorithm against the same written plainly, with tensors and autograd.

#include <tensordict/core/ops.h>
#include <tensordict/models/fitted.h>
#include <tensordict/nn/distributions.h>
#include <tensordict/nn/linear.h>
#include <tensordict/nn/state.h>

#include <catch2/catch_approx.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "agent_parts.h"

namespace tensordict::agent_updates_test {
namespace {

using namespace testing;

/// A whole policy in one class, as a user might write it.
class OwnPolicy : public TensorDictModule {
 public:
  OwnPolicy()
      : TensorDictModule({"obs", "legal"}, {"logits", "value", "action"}),
        layer_(register_module("layer", std::make_shared<Linear>(3, 5))) {}

 private:
  void compute(TensorDict& td) override {
    const at::Tensor out = layer_->forward(td.get("obs").sin());
    const Categorical choice(out.slice(-1, 0, 4), td.get("legal"));
    td.set("logits", out.slice(-1, 0, 4)).set("value", out.select(-1, 4));
    td.set("action", is_training() ? choice.sample() : choice.mode());
  }

  std::shared_ptr<Linear> layer_;
};

// With so large an eps, Adam's move shows the size of each gradient.
const OptimizerOptions kAdam{.lr = 0.05, .weight_decay = 0.01, .clip = 2, .eps = 0.05};

void descend(Optimizer& optimizer, const at::Tensor& loss, const TrainStep& step) {
  optimizer.zero_grad();
  loss.backward({}, std::nullopt, false, optimizer.parameters());
  optimizer.step(step);
}

void check_same_weights(const ModulePtr& got, const ModulePtr& expected) {
  CHECK(allclose(state_dict(*got), state_dict(*expected), 1e-4, 1e-5));
}

/// A collector that goes on as the algorithm's does, with `model`.
rl::Collector twin_collector(const Algorithm& algorithm, const ModulePtr& model, bool discrete, bool explore,
                             Keys keys) {
  rl::Collector collector(noise(discrete)(), model, {.explore = explore, .keys = std::move(keys)});
  collector.load_state(algorithm.state().get_tensordict({"experience", "0", "collector"}));
  return collector;
}

/// The outputs at each of `steps`, with any state `h` carried from the first.
TensorDict unroll(const ModulePtr& model, const TensorDict& steps) {
  std::vector<TensorDict> outputs;
  for (const TensorDict& step : steps.unbind(1)) {
    TensorDict inputs = step.exclude({"next", "action", "raw_action"});
    if (inputs.contains("h") && !outputs.empty()) {
      inputs.set("h", outputs.back().get({"next", "h"}) * step.get("is_init").logical_not().view({-1, 1, 1}));
    }
    outputs.push_back(model->forward(inputs));
  }
  return stack(outputs, 1);
}

void check_ppo(const ModulePtr& model, bool discrete, bool accelerated) {
  const rl::PpoOptions options{.rollout = 12,
                               .epochs = 2,
                               .gamma = 0.9,
                               .lambda = 0.8,
                               .clip = 0.02,
                               .value_weight = 0.3,
                               .entropy_weight = 0.1,
                               .normalize_reward = true,
                               .sequence_length = 12};
  const ModulePtr plain = model->deep_copy();
  const auto ppo =
      rl::make_ppo(model, noise(discrete), options, {.batch_size = 24, .optimizer = kAdam, .accelerate = accelerated});
  TensorDict steps = twin_collector(*ppo, plain, discrete, true, discrete ? Keys{} : Keys{"raw_action"}).collect(12);
  const Metrics metrics = take_step(*ppo, 0);

  observe(plain, steps.flatten().exclude({"next"}));
  const auto likelihood = [&](const TensorDict& outputs) -> std::pair<at::Tensor, at::Tensor> {
    if (discrete) {
      const Categorical choice(outputs.get("logits"), steps.get("legal"));
      return {choice.log_prob(steps.get("action")), choice.entropy()};
    }
    const Normal normal(outputs.get("loc"), outputs.get("scale"));
    return {normal.log_prob(steps.get("raw_action")).sum(-1), normal.entropy().sum(-1)};
  };
  const TensorDict before = unroll(plain, steps).detach();
  const at::Tensor next_value =
      plain->forward(steps.get_tensordict("next").flatten().copy()).get("value").detach().view({2, 12});
  const at::Tensor goes_on = steps.get({"next", "done"}).logical_not();
  const at::Tensor sums = steps.get({"next", "reward"}).clone();
  for (int64_t t = 1; t < 12; ++t) sums.select(1, t) += 0.9 * sums.select(1, t - 1) * goes_on.select(1, t - 1);
  const at::Tensor advantage = steps.get({"next", "reward"}) / sums.std(false) - before.get("value").view({2, 12}) +
                               0.9 * next_value * steps.get({"next", "terminated"}).logical_not();
  for (int64_t t = 10; t >= 0; --t)
    advantage.select(1, t) += 0.9 * 0.8 * advantage.select(1, t + 1) * goes_on.select(1, t);
  const at::Tensor target = advantage + before.get("value").view({2, 12});
  const at::Tensor scaled = (advantage - advantage.mean()) / advantage.std();

  Optimizer optimizer(*plain, kAdam);
  double clipped = 0;
  for (int epoch = 0; epoch < 2; ++epoch) {
    const TensorDict outputs = unroll(plain, steps);
    const auto [log_prob, entropy] = likelihood(outputs);
    const at::Tensor ratio = (log_prob - likelihood(before).first).exp();
    clipped += (ratio - 1).abs().gt(0.02).sum().item<double>() / 48;
    descend(optimizer,
            (-at::min(ratio * scaled, ratio.clamp(0.98, 1.02) * scaled) +
             0.3 * (outputs.get("value").view({2, 12}) - target).square() - 0.1 * entropy)
                .mean(),
            TrainStep(0, 4));
  }
  check_same_weights(model, plain);
  CHECK(clipped > 0);
  CHECK(metrics.at("clip_fraction") == Catch::Approx(clipped));
}

/// The buffer that the algorithm's first updates will draw from.
rl::ReplayBuffer twin_buffer(Algorithm& algorithm, const ModulePtr& model, bool discrete, double epsilon) {
  take_step(algorithm, 0);
  load_state_dict(*model, state_dict(*algorithm.model()));
  rl::ReplayBuffer buffer({.capacity = 100, .alpha = 0.6, .beta = 1, .gamma = 0.9, .n_step = 2});
  buffer.load_state(algorithm.state().get_tensordict({"experience", "0", "memory"}));
  rl::Collector collector = twin_collector(algorithm, model, discrete, !discrete, {});
  collector.set_epsilon(epsilon);
  const TensorDict steps = collector.collect(20);
  observe(model, steps.flatten());
  buffer.extend(steps);
  return buffer;
}

void lag_behind(const ModulePtr& target, const ModulePtr& model) {
  for (const auto& item : target->named_parameters())
    item->detach().lerp_(model->named_parameters()[item.key()].detach(), 0.3);
}

}  // namespace

TEST_CASE("PPO's updates are those of its loss") {
  const bool accelerated = GENERATE(true, false);
  at::manual_seed(0);
  SECTION("masked choices") { check_ppo(steps_of(kStandardize + kChooser + kCritic), true, accelerated); }
  SECTION("a scale that follows the state") {
    check_ppo(steps_of(kStandardize + kPusher + "}," + kCritic), false, accelerated);
  }
  SECTION("samples that round to the bounds") {
    check_ppo(steps_of(kPusher + ", state_dependent_scale: false, initial_scale: 5}," + kCritic), false, accelerated);
  }
  SECTION("a recurrent policy") {
    const std::string memory = "{type: gru, in_keys: [obs], state_keys: [h], out_keys: [obs, next.h], hidden_size: 6},";
    check_ppo(steps_of(memory + kChooser + kCritic), true, accelerated);
  }
  SECTION("a recurrent policy between other steps") {
    check_ppo(steps_of("{type: linear, in_keys: [obs], out_keys: [x], out_features: 4},"
                       "{type: gru, in_keys: [x], state_keys: [h], out_keys: [x, next.h], hidden_size: 6},"
                       "{type: concat, in_keys: [x, obs], out_keys: [obs]}," +
                       kChooser + kCritic),
              true, accelerated);
  }
  SECTION("a user's subclass") { check_ppo(make_cloneable<OwnPolicy>(), true, accelerated); }
}

TEST_CASE("PPO's first ratio is 1 where samples round to the bounds") {
  const ModulePtr model = steps_of(kPusher + ", state_dependent_scale: false, initial_scale: 5}," + kCritic);
  const auto ppo = rl::make_ppo(model, noise(false), {.rollout = 500, .epochs = 1, .clip = 1e-5}, {.batch_size = 1000});
  CHECK(take_step(*ppo, 0).at("clip_fraction") == 0);
}

TEST_CASE("DQN's updates are those of its loss") {
  at::manual_seed(0);
  const rl::DqnOptions options{.off_policy = kReplay, .final_epsilon = 0.2, .exploration = 0.5};
  const ModulePtr model = GENERATE(true, false) ? steps_of(kStandardize + kChooser) : make_cloneable<OwnPolicy>();
  const ModulePtr plain = model->deep_copy();
  const auto dqn = rl::make_dqn(model, noise(true), options,
                                {.batch_size = 32, .optimizer = kAdam, .accelerate = GENERATE(true, false)});
  rl::ReplayBuffer buffer = twin_buffer(*dqn, plain, true, 0.6);
  take_step(*dqn, 1);

  const ModulePtr target = plain->deep_copy();
  Optimizer optimizer(*plain, kAdam);
  for (int update = 0; update < 2; ++update) {
    const TensorDict batch = buffer.sample(32);
    const TensorDict next = batch.get_tensordict("next");
    const auto values = [](const ModulePtr& net, const TensorDict& td) {
      return net->forward(td.copy()).get("logits");
    };
    const at::Tensor best = values(plain, next).masked_fill(~next.get("legal"), -INFINITY).argmax(1, true);
    const at::Tensor goal =
        next.get("reward") + batch.get("discount") * values(target, next).gather(1, best).flatten().detach();
    const at::Tensor value = values(plain, batch).gather(1, batch.get("action").unsqueeze(1)).flatten();
    descend(optimizer, (at::huber_loss(value, goal, at::Reduction::None) * batch.get("weight")).mean(),
            TrainStep(1, 4));
    buffer.update_priorities(batch.get("index"), (value - goal).abs().detach());
    lag_behind(target, plain);
  }
  check_same_weights(model, plain);
}

TEST_CASE("SAC's updates are those of its three losses") {
  at::manual_seed(0);
  const rl::SacOptions options{.off_policy = kReplay, .temperature = 0.5};
  const ModulePtr model = steps_of("{type: standardize, name: scale, in_keys: [obs]}," + kPusher + "}");
  const ModulePtr plain = model->deep_copy();
  const std::string q = "{type: value_head, in_keys: [obs, action], hidden: [8]}";
  const Specs inputs{{"obs", {{3}}}, {"action", {{2}}}};
  const std::vector critics{parse_module(q, inputs), parse_module(q, inputs)};
  const std::vector own{critics[0]->deep_copy(), critics[1]->deep_copy()};
  const std::vector targets{critics[0]->deep_copy(), critics[1]->deep_copy()};
  const auto sac = rl::make_sac(model, critics, noise(false), options,
                                {.batch_size = 32, .optimizer = kAdam, .accelerate = GENERATE(true, false)});
  rl::ReplayBuffer buffer = twin_buffer(*sac, plain, false, 0);
  take_step(*sac, 1);

  const at::Tensor log_temperature = at::full({1}, std::log(0.5)).requires_grad_();
  Optimizer of_temperature({{"t", log_temperature}}, kAdam);
  Optimizer of_actor(*plain, kAdam);
  Optimizer::Weights weights = own[0]->named_parameters();
  for (const auto& item : own[1]->named_parameters()) weights.insert("other." + item.key(), *item);
  Optimizer of_critics(weights, kAdam);
  const auto value = [](const ModulePtr& critic, const TensorDict& td) {
    return critic->forward(td.copy()).get("value").flatten();
  };
  const auto in_units = [](TensorDict td) {
    return td.set("action", (td.get("action") - at::tensor({1.F, 0.25F})) / at::tensor({2.F, 0.25F}));
  };
  const TrainStep step(1, 4);  // and so the same noise
  for (int update = 0; update < 2; ++update) {
    const TensorDict batch = buffer.sample(32);
    const at::Tensor temperature = log_temperature.exp().detach();
    // The actor's own log-probability is that of an action from -1 to 1.
    const TensorDict next = in_units(plain->forward(batch.get_tensordict("next").copy()));
    const at::Tensor soft_value =
        at::min(value(targets[0], next), value(targets[1], next)) - temperature * next.get("log_prob");
    const at::Tensor goal = (next.get("reward") + batch.get("discount") * soft_value).detach();
    const TensorDict now = in_units(plain->forward(batch.copy()));
    const TensorDict taken = in_units(now.detach().set("action", batch.get("action")));
    const at::Tensor errors = at::stack({value(own[0], taken), value(own[1], taken)}) - goal;
    descend(of_critics, (errors.square().sum(0) * batch.get("weight")).mean() / 2, step);
    descend(of_actor, (temperature * now.get("log_prob") - at::min(value(own[0], now), value(own[1], now))).mean(),
            step);
    descend(of_temperature, -(log_temperature * (now.get("log_prob").detach() - 2)).mean(), step);
    buffer.update_priorities(batch.get("index"), errors.abs().amax(0).detach());
    for (const int i : {0, 1}) lag_behind(targets[i], own[i]);
  }
  check_same_weights(model, plain);
  for (const int i : {0, 1}) check_same_weights(critics[i], own[i]);
  CHECK(sac->state().get("log_temperature").allclose(log_temperature));
}

}  // namespace tensordict::agent_updates_test
