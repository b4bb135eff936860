// Actions of several choices and of named parts, from the collector to an export.

#include <tensordict/core/io.h>
#include <tensordict/core/ops.h>
#include <tensordict/models/agents.h>
#include <tensordict/models/modules.h>
#include <tensordict/models/rl.h>
#include <tensordict/nn/compile.h>
#include <tensordict/nn/make_module.h>
#include <tensordict/nn/sequential.h>
#include <tensordict/nn/state.h>

#include <catch2/generators/catch_generators.hpp>

#include <numbers>

#include "support/c_program.h"
#include "support/errors.h"
#include "support/onnx_runtime.h"
#include "tools/training.h"

namespace tensordict::testing::several_actions_test {

namespace {

const rl::ActionSpace kSeveral{.several = {3, 4, 4}};
const rl::ActionSpace kSwitch{.several = {2}};
const rl::ActionSpace kChoices{
    .parts = {{"move", {.choices = 3}}, {"hand", {.parts = {{"keys", {.several = {3, 3}}}}}}}};
const rl::ActionSpace kVectors{
    .parts = {{"turn", {.low = {0}, .high = {1}}}, {"aim", {.low = {-1, 0}, .high = {1, 2}}}}};
const rl::ActionSpace kMixed{.parts = {{"move", {.choices = 3}},
                                       {"aim", {.low = {-1, 0}, .high = {1, 2}}},
                                       {"hand", {.parts = {{"keys", {.several = {3, 2}}}}}}}};

/// Shows a bit for each number of the action, and pays for the share of them that equal it. A choice of 2 pays most of
/// all, and is always masked.
class Copying : public rl::Simulator {
 public:
  explicit Copying(const rl::ActionSpace& actions) : actions_(actions) {
    for (const rl::ActionLeaf& leaf : actions.leaves()) {
      for (const int64_t size : leaf.space.sizes()) sizes_.push_back(size);
      sizes_.resize(sizes_.size() + leaf.space.low.size());
    }
  }

  rl::Spaces spaces() const override {
    return {.observations = std::ssize(sizes_),
            .several = actions_.several,
            .parts = actions_.parts,
            .masked = !actions_.masks().empty()};
  }
  void reset(std::uint64_t seed, std::span<float> obs) override {
    random_ = rl::Random(seed);
    show(obs);
  }
  rl::Outcome step(std::span<const float> action, std::span<float> obs) override {
    float reward = 0;
    for (std::size_t k = 0; k < sizes_.size(); ++k) {
      reward += sizes_[k] > 0 && action[k] == 2 ? 100 : std::max(1 - std::abs(action[k] - bits_[k]), 0.F);
    }
    show(obs);
    return {.reward = reward / static_cast<float>(sizes_.size())};
  }
  void legal(std::span<bool> allowed) const override {
    for (const int64_t size : sizes_) {
      if (size > 2) allowed[2] = false;
      allowed = allowed.subspan(size);
    }
  }

 private:
  void show(std::span<float> obs) {
    bits_.clear();
    for (float& x : obs) x = 2 * bits_.emplace_back(static_cast<float>(random_.below(2))) - 1;
  }

  rl::ActionSpace actions_;
  std::vector<int64_t> sizes_;  // 0 for a float
  std::vector<float> bits_;
  rl::Random random_{0};
};

std::shared_ptr<rl::Environment> copying(const rl::ActionSpace& actions) {
  return rl::make_environment([&] { return std::make_unique<Copying>(actions); }, {.count = 8, .max_steps = 3});
}

Registry with_copying(const rl::ActionSpace& actions) {
  return Registry::builtin().add<rl::Environment>("copying",
                                                  [=](const Config& /*config*/) { return copying(actions); });
}

const std::string kDiscrete = "{type: discrete_actor, in_keys: [obs], hidden: [8]},";
const std::string kContinuous = "{type: continuous_actor, in_keys: [obs], hidden: [8]},";

/// Trains in `dir / name`, for four steps unless told otherwise.
CliResult train_copying(const TempDir& dir, const std::string& name, const rl::ActionSpace& actions,
                        const std::string& actors, const Arguments& more = {},
                        const std::string& algorithm = "ppo, rollout: 8, epochs: 2, gamma: 0, eval_episodes: 16") {
  const auto config = dir.write(
      "agent.yaml",
      "env: {type: copying}\noptimizer: {lr: 0.03}\nmodel: {type: sequential, modules: [" + actors +
          "{type: value_head, in_keys: [obs], hidden: []}]}\ntrain: {frames: 256, batch_size: 32, algorithm: {type: " +
          algorithm + "}}");
  return cli(Arguments{"train", config, "--out", dir / name} + more, with_copying(actions));
}

void require_done(const CliResult& result) {
  INFO(result.err);
  REQUIRE(result.status == 0);
}

ModulePtr mixed_policy() {
  return parse_module(R"({type: sequential, modules: [
      {type: discrete_actor, in_keys: [obs], hidden: [4], actions: {move: 3, hand: {keys: [3, 2]}}},
      {type: continuous_actor, in_keys: [obs], hidden: [4], actions: {aim: 2}, distribution: normal, low: {aim: [-1, 0]}, high: {aim: [1, 2]}},
      {type: value_head, in_keys: [obs], hidden: []}]})",
                      copying(kMixed)->specs());
}

/// The log-probability and the entropy of one row's `part`, from the definitions.
std::pair<double, double> by_definition(const TensorDict& row, const rl::ActionLeaf& part) {
  double log_prob = 0;
  double entropy = 0;
  const auto number = [&](const char* root, int64_t k) {
    return row.get(part.under(root)).flatten()[k].item<double>();
  };
  for (int64_t k = 0; k < std::ssize(part.space.low); ++k) {
    const double spread = std::log(number("scale", k) * std::sqrt(2 * std::numbers::pi));
    log_prob -= spread + std::pow((number("raw_action", k) - number("loc", k)) / number("scale", k), 2) / 2;
    entropy += spread + 0.5;
  }
  int64_t first = 0;
  int64_t place = 0;
  for (const int64_t size : part.space.sizes()) {
    const auto weight = [&](int64_t k) { return number("legal", first + k) * std::exp(number("logits", first + k)); };
    double total = 0;
    for (int64_t k = 0; k < size; ++k) total += weight(k);
    for (int64_t k = 0; k < size; ++k) entropy -= weight(k) > 0 ? weight(k) / total * std::log(weight(k) / total) : 0;
    log_prob += std::log(weight(std::lround(number("action", place++))) / total);
    first += size;
  }
  return {log_prob, entropy};
}

}  // namespace

TEST_CASE("the collector keeps each part to its mask and bounds, and has its log-probability") {
  rl::Collector collector(copying(kMixed), mixed_policy(), {.accelerate = GENERATE(false, true)});
  collector.set_epsilon(GENERATE(0.0, 1.0));
  const TensorDict steps = collector.collect(4).flatten();
  CHECK((lacks_kernels() || collector.fallbacks().empty()));
  for (const TensorDict& row : steps.unbind(0)) {
    for (const rl::ActionLeaf& part : kMixed.leaves()) {
      REQUIRE(std::abs(row.get(part.under("log_prob")).item<double>() - by_definition(row, part).first) < 1e-4);
    }
  }
  CHECK(steps.get({"action", "hand", "keys"}).amax(0).equal(at::ones({2}, at::kLong)));
  CHECK(steps.get({"action", "hand", "keys"}).amin(0).equal(at::zeros({2}, at::kLong)));
  CHECK(steps.get({"action", "aim"}).select(1, 1).min().item<float>() >= 0);
}

TEST_CASE("PPO's log-probability and entropy are the sums over the parts") {
  const Keys read{"log_prob", "entropy", "action", "raw_action", "legal", "logits", "loc", "scale"};
  class Checking : public TensorDictModule {
   public:
    explicit Checking(const Keys& keys) : TensorDictModule(keys, {"loss"}) {}
    int64_t rows = 0;

   private:
    void compute(TensorDict& td) override {
      for (const TensorDict& row : td.unbind(0)) {
        double log_prob = row.get("log_prob").item<double>();
        double entropy = row.get("entropy").item<double>();
        for (const rl::ActionLeaf& part : kMixed.leaves()) {
          const auto own = by_definition(row, part);
          log_prob -= own.first;
          entropy -= own.second;
        }
        REQUIRE(std::abs(log_prob) + std::abs(entropy) < 1e-4);
        ++rows;
      }
      td.set("loss", td.get("log_prob"));
    }
  };
  const auto loss = std::make_shared<Checking>(read);
  TrainStep step(0, 1);
  rl::make_ppo(mixed_policy(), [] { return copying(kMixed); }, {.rollout = 2, .epochs = 1, .loss = loss}, {})
      ->step(step);
  CHECK(loss->rows >= 16);
}

TEST_CASE("PPO learns a masked task of several choices, and one of mixed parts") {
  const TempDir dir;
  for (const bool mixed : {false, true}) {
    for (const std::string seed : {"1", "2", "3"}) {
      const std::string name = c10::str(mixed, seed);
      const CliResult result =
          train_copying(dir, name, mixed ? kMixed : kSeveral, mixed ? kDiscrete + kContinuous : kDiscrete,
                        {"train.frames=2048", "train.seed=" + seed});
      require_done(result);
      // Chance earns under 1.5, and the best policy 3.
      CHECK(read_summary(dir / name)["return"].get<double>() > 2.5);
    }
  }
}

TEST_CASE("actors take their sizes from any action, and a run resumes, opens and exports without its environment") {
  const auto [actions, actors] = GENERATE(table<rl::ActionSpace, std::string>(
      {{kSwitch, kDiscrete},
       {kSeveral,
        "{type: linear, in_keys: [obs], out_keys: [logits], out_features: 11}, {type: probabilistic, in_keys: [logits, "
        "legal]},"},
       {kChoices, "{type: discrete_actor, in_keys: [obs, legal], hidden: [8]},"},
       {kVectors, kContinuous},
       {{.parts = {{"keys", {.several = {2, 2}}}, {"keys2", {.several = {2, 2}}}}}, kDiscrete},
       {kMixed,
        "{type: gru, in_keys: [obs], state_keys: [h], out_keys: [x, next.h], hidden_size: 4},"
        "{type: discrete_actor, in_keys: [x], out_keys: [action.move], hidden: []},"
        "{type: discrete_actor, in_keys: [x], out_keys: [action.hand], hidden: []},"
        "{type: continuous_actor, in_keys: [x], out_keys: [action.aim], hidden: [], distribution: normal, "
        "state_dependent_scale: false},"}}));
  CAPTURE(actors);
  const TempDir dir;
  const Arguments more{"train.algorithm.entropy_weight=0.01", "train.algorithm.sequence_length=4",
                       "optimizer.schedule=constant"};
  require_done(train_copying(dir, "whole", actions, actors, more));
  require_done(train_copying(dir, "broken", actions, actors, more + Arguments{"train.frames=128"}));
  require_done(cli({"train", dir / "broken", "--extend", "2"}, with_copying(actions)));
  const ModulePtr model = load_pipeline(dir / "whole");
  CHECK(equal(state_dict(*model), state_dict(*load_pipeline(dir / "broken"))));
  CHECK(equal(state_dict(*model), state_dict(*model->clone())));

  TrainOptions train;
  train.warn = [](const std::string& warning) {
    if (!lacks_kernels()) FAIL_CHECK(warning);
  };
  const auto ppo = rl::make_ppo(
      load_pipeline(dir / "whole"), [space = actions] { return copying(space); },
      {.rollout = 4, .epochs = 2, .entropy_weight = 0.01}, train);
  for (const int64_t index : {0, 1}) {
    TrainStep step(index, 2);
    ppo->step(step);
  }

  const auto environment = copying(actions);
  rl::Collector collector(environment, model, {.explore = false});
  const TensorDict steps = collector.collect(1).flatten();
  const TensorDict rows = steps.exclude({"action", "log_prob", "logits", "loc", "scale", "next"});
  const auto actor = dynamic_cast<SequentialTensorDict&>(*model).select_subsequence({"action"});
  const TensorDict chosen = actor->forward(rows.clone());
  for (const auto& [key, spec] : actions.specs()) CHECK(chosen.get(key).allclose(steps.get(key), 1e-4, 1e-5));
  CHECK((lacks_kernels() || compile(*actor, rows)->fallbacks().empty()));

  require_done(cli({"export", dir / "whole", "--output", dir / "policy.onnx", "--keys", "action"}));
  const auto exported = OnnxModel(dir / "policy.onnx").run(rows);
  for (const auto& [key, spec] : actions.specs()) CHECK(exported.at(key.str()).allclose(steps.get(key), 1e-4, 1e-5));
  if (lacks_kernels()) return;
  require_done(cli({"export", dir / "whole", "--output", dir / "policy.c"}));
  CProgram(dir / "policy.c", {"-O0"}).check_agrees(*model, rows);
}

TEST_CASE("nll is the likelihood of several choices under the actor") {
  const TempDir dir;
  const at::Tensor bits = at::arange(32).remainder(2).unsqueeze(1);
  save(TensorDict({{"obs", bits.to(at::kFloat)}, {"taken", at::cat({bits, 2 - bits}, 1)}}, {32}),
       dir / "rows.safetensors");
  const auto config = dir.write("imitate.yaml", R"(
data: {type: tensordict, path: rows.safetensors}
model: {type: discrete_actor, in_keys: [obs], hidden: [], actions: [2, 3]}
loss: {type: nll, in_keys: [logits, taken]}
optimizer: {lr: 0.3}
train: {steps: 30, batch_size: 8})");
  require_done(cli({"train", config, "--out", dir / "run"}));
  require_done(cli({"run", dir / "run", "--input", dir / "rows.safetensors", "--output", dir / "out.safetensors"}));
  CHECK(load(dir / "out.safetensors").get("action").equal(at::cat({bits, 2 - bits}, 1)));
}

TEST_CASE("an algorithm, a model or a space that does not fit is refused") {
  const TempDir dir;
  const auto refused = [&](const rl::ActionSpace& actions, const std::string& actors, const std::string& cause) {
    check_refused(train_copying(dir, "run", actions, actors), cause);
  };
  check_refused(train_copying(dir, "run", kSeveral, kDiscrete, {}, "dqn"), "several choices; use PPO");
  check_refused(train_copying(dir, "run", kVectors, kContinuous, {}, "sac"), "named parts; use PPO");
  refused(kMixed, kDiscrete, "\"action.aim\"; add a continuous_actor");
  refused(kChoices, kContinuous, "no continuous part");
  refused(kSeveral, kContinuous, "use a discrete_actor");
  refused(kSeveral, "{type: discrete_actor, in_keys: [obs], actions: [4, 4, 3]},", "takes choices among [3, 4, 4]");
  refused(kChoices, "{type: discrete_actor, in_keys: [obs], out_keys: [action.jump]},", "no part \"action.jump\"");
  refused({.parts = {{"a", {.choices = 2}}, {"b", {.choices = 2}}}},
          "{type: discrete_actor, in_keys: [obs], out_keys: [action.a, p, logits]},"
          "{type: discrete_actor, in_keys: [obs], out_keys: [action.b, q, logits]},",
          "both come from \"logits\"");

  CHECK_ERROR(ConfigError, "not 0", copying({.several = {2, 0}}));
  CHECK_ERROR(ConfigError, "two parts", copying({.parts = {{"a", kSwitch}, {"a", kSwitch}}}));
  CHECK_ERROR(ConfigError, "without a dot", copying({.parts = {{"a.b", kSwitch}}}));
  CHECK_ERROR(ConfigError, "at \"action.b\"", copying({.parts = {{"a", kSwitch}, {"b", {}}}}));

  const auto always = [](const std::vector<int64_t>& action) {
    const auto act = [=](const at::Tensor& obs) { return at::tensor(action).expand({obs.size(0), 3}); };
    rl::Collector(copying(kSeveral), make_module(act, {"obs"}, {"action"})).collect(1);
  };
  CHECK_ERROR(Error, "2 is not allowed now", always({0, 3, 2}));
  CHECK_ERROR(Error, "none of the 3 choices", always({3, 0, 0}));
}

}  // namespace tensordict::testing::several_actions_test
