#include <tensordict/core/ops.h>
#include <tensordict/models/modules.h>
#include <tensordict/models/standardize.h>
#include <tensordict/models/train/optimizer.h>
#include <tensordict/nn/probabilistic.h>
#include <tensordict/nn/sequential.h>
#include <tensordict/nn/simd/elements.h>
#include <tensordict/nn/state.h>

#include <ATen/CPUGeneratorImpl.h>
#include <catch2/generators/catch_generators.hpp>

#include "acting.h"
#include "support/allocations.h"
#include "support/errors.h"

namespace tensordict::collector_test {
namespace {

using at::indexing::Slice;
using testing::always;
using testing::builtin_environment;

/// Counts its steps, each of which pays 1, and terminates at `end`. At step `fails`, it gives NaN or throws.
struct Clock : rl::Simulator {
  explicit Clock(float end, float fails = -1, bool throws = false) : end(end), fails(fails), throws(throws) {}

  rl::Spaces spaces() const override { return {.observations = 1, .choices = 3, .masked = true}; }
  void reset(std::uint64_t /*seed*/, std::span<float> obs) override { obs[0] = time = 0; }
  rl::Outcome step(std::span<const float> /*action*/, std::span<float> obs) override {
    obs[0] = ++time;
    if (time == fails && throws) throw std::runtime_error("the spring broke");
    return {.reward = time == fails ? NAN : 1.F, .terminated = time == end};
  }
  void legal(std::span<bool> allowed) const override { allowed[1 + static_cast<int>(time) % 2] = false; }

  float end;
  float fails;
  bool throws;
  float time = 0;
};

std::shared_ptr<rl::Environment> clocks(int64_t count, float end, int64_t max_steps) {
  return rl::make_environment([=] { return std::make_unique<Clock>(end); }, {.count = count, .max_steps = max_steps});
}

/// Two screens that brighten by the action, and are cleared above 4. It saves no state.
class Screens : public rl::Environment {
 public:
  Screens() : Environment(2, {{{"camera", "pixels"}, {.shape = {2, 2}, .dtype = at::kByte}}}, {.choices = 3}) {}

  TensorDict reset(std::span<const rl::Start> starts) override {
    for (const rl::Start& start : starts) light_[start.instance] = 0;
    return shown();
  }
  TensorDict step(const TensorDict& td) override {
    light_ += td.get("action") * at::tensor({1, 2});
    return shown().set("reward", light_.to(at::kFloat)).set("terminated", light_ > 4).set("truncated", light_ < 0);
  }

 private:
  TensorDict shown() const {
    return TensorDict({{{"camera", "pixels"}, light_.to(at::kByte).view({2, 1, 1}).expand({2, 2, 2})}}, {2});
  }

  at::Tensor light_ = at::zeros({2}, at::kLong);
};

const at::Tensor& first_choice() {
  static const at::Tensor choice = at::scalar_tensor(0, at::kLong);
  return choice;
}

std::vector<double> stream_of(const TensorDict& steps, const Key& key, int64_t instance = 0) {
  const at::Tensor values = steps.get(key)[instance].flatten().to(at::kDouble).contiguous();
  return {values.data_ptr<double>(), values.data_ptr<double>() + values.numel()};
}

/// Samples from parameters that are the same everywhere.
ModulePtr fixed_policy(const at::Tensor& first, const at::Tensor& scale, const ProbabilisticOptions& options) {
  const auto parameters = [=](const at::Tensor& obs) {
    return std::tuple(obs.slice(1, 0, 1) * 0 + first, obs.slice(1, 0, 1) * 0 + scale);
  };
  const bool discrete = options.family == Family::Categorical;
  return std::make_shared<SequentialTensorDict>(
      make_module(parameters, {"obs"}, {"first", "scale"}),
      std::make_shared<ProbabilisticModule>(Keys{Key("first"), Key(discrete ? "legal" : "scale")},
                                            Keys{"action", "log_prob"}, options));
}

ModulePtr actor_critic_for(const rl::Environment& environment, const std::string& actor) {
  at::manual_seed(0);
  return parse_module("{type: sequential, modules: [{type: standardize, in_keys: [obs], out_keys: [obs]}, " + actor +
                          ", {type: value_head, in_keys: [obs], hidden: [8]}]}",
                      environment.specs());
}

constexpr const char* kDiscreteActor = "{type: discrete_actor, in_keys: [obs], hidden: [8], actions: 2}";
constexpr const char* kContinuousActor = "{type: continuous_actor, in_keys: [obs], hidden: [8], actions: 1}";
constexpr const char* kRecurrentActor =
    "{type: gru, in_keys: [obs], state_keys: [h], out_keys: [x, next.h], hidden_size: 4}, "
    "{type: discrete_actor, in_keys: [x], hidden: [], actions: 2}";

}  // namespace

TEST_CASE("a time limit is bootstrapped from the true last observation, unless the episode terminates too") {
  const bool terminates = GENERATE(false, true);
  rl::Collector collector(clocks(2, terminates ? 3 : 9, 3), always(first_choice()));
  TensorDict steps = collector.collect(5);
  using Row = std::vector<double>;
  CHECK(stream_of(steps, "obs") == Row{0, 1, 2, 0, 1});
  CHECK(stream_of(steps, {"next", "obs"}) == Row{1, 2, 3, 1, 2});
  CHECK(stream_of(steps, "is_init") == Row{1, 0, 0, 1, 0});
  CHECK(stream_of(steps, {"next", "truncated"}) == Row{0, 0, 1, 0, 0});
  CHECK(stream_of(steps, {"next", "done"}) == Row{0, 0, 1, 0, 0});
  steps.set("value", steps.get("obs") * 10).set({"next", "value"}, steps.get({"next", "obs"}) * 10);
  rl::gae(steps, {.gamma = 0.5, .lambda = 1});
  CHECK(stream_of(steps, "return")[2] == (terminates ? 1 : 16));

  CHECK(collector.collect(1).get({"next", "done"}).all().item<bool>());
  REQUIRE(collector.episodes().size() == 2);
  CHECK(collector.episodes()[1].total_reward == 3);
  CHECK(collector.episodes()[1].length == 3);
  CHECK(collector.frames() == 12);
}

TEST_CASE("choices follow their probabilities, and a masked one is never taken") {
  const at::Tensor logits = at::tensor({0.F, 1.F, -1.F});
  rl::Collector collector(clocks(4, 6, 0), fixed_policy(logits, logits, {}));
  const auto check_shares = [&](double at_even, double at_odd) {
    const TensorDict steps = collector.collect(1000).reshape({-1});
    CHECK(steps.get("legal").gather(1, steps.get("action").unsqueeze(1)).all().item<bool>());
    const at::Tensor first = steps.get("action").eq(0).to(at::kDouble).view({-1, 2}).mean(0);
    CHECK(first.allclose(at::tensor({at_even, at_odd}), 0, 0.04));
    return steps;
  };
  const TensorDict steps = check_shares(0.731, 0.269);
  CHECK(steps.get("log_prob")
            .allclose(Categorical(logits.expand({4000, 3}), steps.get("legal")).log_prob(steps.get("action"))));
  collector.set_epsilon(1);
  const TensorDict at_random = check_shares(0.5, 0.5);
  CHECK(at_random.get("log_prob")
            .allclose(Categorical(logits.expand({4000, 3}), at_random.get("legal")).log_prob(at_random.get("action"))));
  collector = rl::Collector(clocks(4, 6, 0), fixed_policy(logits, logits, {}), {.explore = false});
  check_shares(1, 0);
  collector.set_epsilon(0.2);
  check_shares(0.9, 0.1);
  CHECK_ERROR(ConfigError, "from 0 to 1", collector.set_epsilon(NAN));
}

TEST_CASE("a continuous action keeps its sample from before the tanh or the clipping, with the exact log-probability") {
  const Family family = GENERATE(Family::TanhNormal, Family::Normal);
  rl::Collector collector(builtin_environment("{type: pendulum, count: 4}"),
                          fixed_policy(at::tensor({1.F}), at::tensor({5.F}), {.family = family, .low = -2, .high = 2}));
  const TensorDict steps = collector.collect(1000);
  const at::Tensor raw = steps.get("raw_action").to(at::kDouble);
  CHECK(std::abs(raw.mean().item<double>() - 1) < 0.25);
  CHECK(std::abs(raw.std().item<double>() - 5) < 0.25);
  CHECK(steps.get("action").abs().eq(2).sum().item<int64_t>() > 100);
  at::Tensor log_prob = Normal(at::ones_like(raw), at::full_like(raw, 5)).log_prob(raw);
  if (family == Family::TanhNormal) log_prob -= (2 / raw.cosh().square()).log();
  CHECK(steps.get("log_prob").allclose(log_prob.squeeze(-1).to(at::kFloat), 1e-6, 1e-6));
  CHECK(steps.get("action").allclose((family == Family::Normal ? raw.clamp(-2, 2) : 2 * raw.tanh()).to(at::kFloat)));

  collector.set_epsilon(1);
  const TensorDict at_random = collector.collect(1000);
  const at::Tensor action = at_random.get("action");
  CHECK(std::abs(action.abs().mean().item<double>() - 1) < 0.05);
  const at::Tensor behind = at_random.get("raw_action");
  CHECK(action.allclose(family == Family::Normal ? behind : 2 * behind.tanh(), 1e-5, 1e-6));
  const at::Tensor loc = at::ones_like(action);
  const at::Tensor expected = family == Family::Normal ? Normal(loc, 5 * loc).log_prob(action)
                                                       : TanhNormal(loc, 5 * loc, -2, 2).log_prob(action);
  CHECK(at_random.get("log_prob").allclose(expected.squeeze(-1), 1e-3, 1e-3));
}

TEST_CASE("steps hold the raw observation, and what the policy writes for it, accelerated or not") {
  const auto environment = builtin_environment("{type: pendulum, count: 3}");
  const ModulePtr policy = actor_critic_for(*environment, kContinuousActor);
  rl::Collector collector(environment, policy, {.accelerate = GENERATE(true, false)});
  const TensorDict before = collector.collect(20);
  for (const auto& part : policy->modules(false)) {
    if (auto* standardize = part->as<Standardize>()) standardize->observe(before);
  }
  for (const at::Tensor& weight : policy->parameters()) weight.detach().mul_(0.5);

  const TensorDict steps = collector.collect(20);
  CHECK(steps.get("obs").select(1, 0).equal(before.get({"next", "obs"}).select(1, -1)));
  const Keys written{"loc", "scale", "value"};
  CHECK(allclose(steps.select(written), policy->forward(steps.select({"obs"})).select(written), 1e-4, 1e-5));
  CHECK(policy->is_training());

  const TensorDict lean = rl::Collector(environment, policy, {.keys = Keys{"raw_action"}}).collect(1);
  CHECK(lean.exclude({"next", "collector"}).keys() == Keys{"obs", "is_init", "action", "raw_action"});
}

TEST_CASE("steps after the sampler see the sample, and a policy that cannot be recorded still acts") {
  const auto branching = [](const at::Tensor& unit) { return unit.sum().item<float>() > 9 ? unit : unit * 2; };
  const auto policy = std::make_shared<SequentialTensorDict>(
      fixed_policy(at::tensor({0.F}), at::tensor({1.F}), {.family = Family::TanhNormal}),
      make_module(branching, {"action"}, {"action"}));
  rl::Collector collector(builtin_environment("{type: pendulum}"), policy);
  const TensorDict steps = collector.collect(20);
  CHECK(steps.get("action").allclose(2 * steps.get("raw_action").tanh()));
  CHECK_ERROR(ConfigError, "would not be that of a random action", collector.set_epsilon(0.1));
}

TEST_CASE("recurrent state is carried from step to step, and is zero where an episode begins") {
  const auto environment = builtin_environment("{type: cart_pole, count: 2, max_steps: 4}");
  const ModulePtr policy = actor_critic_for(*environment, kRecurrentActor);
  const TensorDict steps = rl::Collector(environment, policy, {.keys = Keys{"logits"}}).collect(10);
  const at::Tensor carried = steps.get({"next", "h"}).roll(1, 1);
  CHECK(steps.get("h").equal(carried.masked_fill(steps.get("is_init").view({2, 10, 1, 1}), 0)));
  const TensorDict again = policy->forward(steps.select({"obs", "h"}));
  CHECK(again.get({"next", "h"}).allclose(steps.get({"next", "h"}), 1e-4, 1e-5));
  CHECK(again.get("logits").allclose(steps.get("logits"), 1e-4, 1e-5));
}

TEST_CASE("an environment of any keys is collected, and begins new episodes if it saves no state") {
  rl::Collector collector(std::make_shared<Screens>(), always(at::scalar_tensor(2, at::kLong)));
  const TensorDict steps = collector.collect(4);
  const auto corner = [&](const Key& key) { return steps.get(key).select(3, 0).select(2, 1).flatten().to(at::kInt); };
  CHECK(corner({"camera", "pixels"}).equal(at::tensor({0, 2, 4, 0, 0, 4, 0, 4})));
  CHECK(corner({"next", "camera", "pixels"}).equal(at::tensor({2, 4, 6, 2, 4, 8, 4, 8})));
  collector.load_state(collector.state());
  CHECK(collector.collect(1).get("is_init").all().item<bool>());
  CHECK(collector.frames() == 10);
}

TEST_CASE("a restored collector goes on exactly, however its steps are split") {
  const auto [type, actor] = GENERATE(table<std::string, std::string>({{"cart_pole", kDiscreteActor},
                                                                       {"cart_pole", kRecurrentActor},
                                                                       {"pendulum", kContinuousActor},
                                                                       {"pendulum", ""}}));
  const std::string yaml = "{type: " + type + ", count: 3, max_steps: 17}";
  const ModulePtr policy =
      actor.empty()
          ? make_module([](const at::Tensor& obs) { return at::randn({obs.size(0), 1}); }, {"obs"}, {"action"})
          : actor_critic_for(*builtin_environment(yaml), actor);
  rl::Collector first(builtin_environment(yaml), policy, {.seed = 1});
  first.set_epsilon(0.3);
  first.collect(25);
  rl::Collector second(builtin_environment(yaml), policy, {.seed = 2});
  second.load_state(testing::through_file(first.state()));
  const TensorDict early = second.collect(1);
  CHECK(equal(first.collect(30), cat({early, second.collect(29)}, 1)));
  CHECK(equal(first.state(), second.state()));

  rl::Collector other(builtin_environment("{type: " + type + ", count: 2}"), policy);
  CHECK_ERROR(ShapeError, "expected [2]", other.load_state(first.state()));
}

TEST_CASE("noise inside a policy follows the collector's seed, and leaves LibTorch's generator alone") {
  const auto noisy = [](const at::Tensor& obs) { return at::randn_like(obs.slice(1, 0, 1)); };
  const ModulePtr policy = make_module(noisy, {"obs"}, {"action"});
  const auto actions = [&](std::uint64_t seed) {
    rl::Collector collector(builtin_environment("{type: pendulum}"), policy, {.seed = seed, .explore = false});
    return collector.collect(20).get("action");
  };
  const at::Tensor generator = at::detail::getDefaultCPUGenerator().get_state();
  const at::Tensor first = actions(1);
  CHECK(first.std().item<double>() > 0.3);
  CHECK(actions(1).equal(first));
  CHECK_FALSE(actions(2).equal(first));
  CHECK(at::detail::getDefaultCPUGenerator().get_state().equal(generator));
}

TEST_CASE("collecting into a reused tensordict fills its tensors") {
  const auto environment = builtin_environment("{type: cart_pole, count: 4}");
  rl::Collector collector(environment, actor_critic_for(*environment, kDiscreteActor));
  const TensorDict out = collector.collect(100);
  const at::Tensor obs = out.get("obs");
  const at::Tensor last = out.get({"next", "obs"}).select(1, -1).clone();
  const at::Tensor goes_on = ~out.get({"next", "done"}).select(1, -1);
  collector.collect_out(out);
  CHECK(obs.select(1, 0).index({goes_on}).equal(last.index({goes_on})));
  CHECK_ERROR(KeyError, "\"action\" is missing", collector.collect_out(out.exclude({"action"})));
  CHECK_ERROR(TypeError, "contiguous", collector.collect_out(out.index({Slice(), Slice(0, 5)})));
}

TEST_CASE("collecting into a reused tensordict allocates nothing, though the weights change") {
  if (detail::element_kernels() == nullptr) SKIP("built without Highway");
  const bool discrete = GENERATE(true, false);
  const auto environment = builtin_environment(discrete ? "{type: cart_pole, count: 4}" : "{type: pendulum, count: 4}");
  const ModulePtr policy = actor_critic_for(*environment, discrete ? kDiscreteActor : kContinuousActor);
  rl::Collector collector(environment, policy);
  collector.set_epsilon(1);
  const TensorDict out = collector.collect(GENERATE(1, 250));
  collector.set_epsilon(0.5);
  for (const bool moves : {false, true}) {
    for (const at::Tensor& weight : policy->parameters())
      moves ? weight.set_data(weight / 2) : void(weight.data() += 1);
    const int64_t before = testing::allocations().calls;
    collector.collect_out(out);
    const int64_t calls = testing::allocations().calls - before;
    if (!moves) CHECK(calls == 0);
    CHECK(out.get("value").allclose(policy->forward(out.select({"obs"})).get("value"), 1e-4, 1e-5));
  }
}

TEST_CASE("a collector acts on the weights as they are now") {
  const auto environment = builtin_environment("{type: pendulum}");
  const ModulePtr policy =
      parse_module("{type: continuous_actor, in_keys: [obs], hidden: [8], actions: 1}", environment->specs());
  rl::Collector collector(environment, policy);
  Optimizer optimizer(*policy, {.lr = 0.1});
  for (int round = 0; round < 4; ++round) {
    const TensorDict steps = collector.collect(5);
    const at::Tensor loc = policy->forward(steps.select({"obs"})).get("loc");
    CHECK(steps.get("loc").allclose(loc, 1e-4, 1e-5));
    loc.sum().backward();
    optimizer.step(0, 1);
  }
}

TEST_CASE("a pure policy that changes its input in place leaves the steps' observations alone") {
  struct Doubling : TensorDictModule {
    Doubling() : TensorDictModule({"obs"}, {"action"}) {}
    bool pure() const override { return true; }
    void compute(TensorDict& td) override { td.set("action", td.get("obs").mul_(2).sum(-1).mul(0).to(at::kLong)); }
  };
  rl::Collector collector(clocks(2, 9, 0), std::make_shared<Doubling>(), {.accelerate = GENERATE(true, false)});
  CHECK(stream_of(collector.collect(4), "obs") == std::vector<double>{0, 1, 2, 3});
}

TEST_CASE("evaluation plays the same episodes with any number of instances, and changes nothing") {
  const auto environment = builtin_environment("{type: cart_pole}");
  const ModulePtr policy = actor_critic_for(*environment, kDiscreteActor);
  const TensorDict weights = state_dict(*policy).clone();
  const auto lengths = [&](const std::string& yaml, int64_t max_steps) {
    std::vector<int64_t> found;
    for (const rl::Episode& episode :
         rl::evaluate(*builtin_environment(yaml), policy, {.episodes = 10, .seed = 5, .max_steps = max_steps})) {
      found.push_back(episode.length);
    }
    return found;
  };
  std::vector<int64_t> by_hand;
  const ModulePtr copy = policy->deep_copy();
  copy->eval();
  for (std::uint64_t seed = 5; seed < 15; ++seed) {
    TensorDict shown = environment->reset(std::array{rl::Start{0, seed}});
    by_hand.push_back(0);
    for (bool over = false; !over; ++by_hand.back()) {
      shown = environment->step(copy->forward(shown.clone()));
      over = shown.get("terminated").item<bool>();
    }
  }
  const at::Tensor generator = at::detail::getDefaultCPUGenerator().get_state();
  CHECK(lengths("{type: cart_pole}", 500) == by_hand);
  CHECK(lengths("{type: cart_pole, count: 4}", 500) == by_hand);
  CHECK(lengths("{type: cart_pole, count: 16}", 3) == std::vector<int64_t>(10, 3));
  CHECK(equal(state_dict(*policy), weights));
  CHECK(at::detail::getDefaultCPUGenerator().get_state().equal(generator));
  CHECK(policy->is_training());
}

TEST_CASE("a simulator that gives NaN or throws is named with the frame, and an earlier state still loads") {
  const bool throws = GENERATE(false, true);
  int made = 0;
  const auto make = [&] { return std::make_unique<Clock>(9, ++made == 3 ? 5 : -1, throws); };
  rl::Collector collector(rl::make_environment(make, {.count = 4}), always(first_choice()));
  collector.collect(2);
  const TensorDict earlier = collector.state();
  CHECK_ERROR(Error,
              throws ? "at frame 16, instance 2: the spring broke"
                     : "at frame 16, instance 2: the environment gave nan in \"reward\"",
              collector.collect(5));
  CHECK_ERROR(Error, "an earlier step failed", collector.collect(1));
  collector.load_state(earlier);
  CHECK(stream_of(collector.collect(2), "obs", 2) == std::vector<double>{2, 3});
}

TEST_CASE("a policy that does not fit its environment is refused") {
  const auto collect = [](const std::shared_ptr<rl::Environment>& environment, const ModulePtr& policy) {
    return rl::Collector(environment, policy).collect(2);
  };
  const auto cart_pole = builtin_environment("{type: cart_pole}");
  const auto pendulum = builtin_environment("{type: pendulum}");
  const ModulePtr three =
      parse_module("{type: discrete_actor, in_keys: [obs], hidden: [], actions: 3}", cart_pole->specs());
  CHECK_ERROR(ShapeError, "among 3 actions, but the environment has 2", collect(cart_pole, three));
  CHECK_ERROR(ShapeError, "one of 2 choices", collect(cart_pole, actor_critic_for(*cart_pole, kContinuousActor)));
  CHECK_ERROR(ShapeError, "a vector of shape [1]", collect(pendulum, always(at::zeros({2}))));
  CHECK_ERROR(KeyError, "which the environment does not show", collect(std::make_shared<Screens>(), three));
  CHECK_ERROR(KeyError, "writes no \"action\"", collect(pendulum, std::make_shared<Standardize>("obs", "x")));
  CHECK_ERROR(Error, "instance 0: the policy gave an action that is NaN",
              collect(pendulum, always(at::full({1}, NAN))));
  CHECK_ERROR(Error, "none of the 2 choices", collect(cart_pole, always(at::scalar_tensor(2, at::kLong))));
  CHECK_ERROR(Error, "is not allowed now", collect(clocks(1, 5, 0), always(at::scalar_tensor(1, at::kLong))));
  const at::Tensor broken = at::tensor({0.F, 1.F, NAN});
  CHECK_ERROR(Error, "a logit of nan", collect(clocks(1, 5, 0), fixed_policy(broken, broken, {})));
}

}  // namespace tensordict::collector_test
