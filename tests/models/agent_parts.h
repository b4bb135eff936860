#pragma once

// A task and parts of models, for the tests of agents.

#include <tensordict/models/agents.h>
#include <tensordict/models/modules.h>
#include <tensordict/models/rl.h>

namespace tensordict::testing {

/// Shows noise, and pays by it. Episodes end in both ways, and sometimes in both at once.
class Noise : public rl::Simulator {
 public:
  explicit Noise(bool discrete) : discrete_(discrete) {}

  rl::Spaces spaces() const override {
    if (discrete_) return {.observations = 3, .choices = 4, .masked = true};
    return {.observations = 3, .low = {-1, 0}, .high = {3, 0.5}};
  }
  void reset(std::uint64_t seed, std::span<float> obs) override {
    random_ = rl::Random(seed);
    show(obs);
  }
  rl::Outcome step(std::span<const float> action, std::span<float> obs) override {
    show(obs);
    return {.reward = 3 * obs[0] + action[0], .terminated = random_.uniform() < 0.25};
  }
  void legal(std::span<bool> allowed) const override { allowed[banned_] = false; }

 private:
  void show(std::span<float> obs) {
    obs[0] = static_cast<float>(random_.normal());
    obs[1] = static_cast<float>(random_.uniform(2, 4));
    obs[2] = 1;  // a constant
    banned_ = random_.below(4);
  }

  bool discrete_;
  rl::Random random_{0};
  int64_t banned_ = 0;
};

inline rl::EnvironmentFactory noise(bool discrete) {
  return [=] {
    return rl::make_environment([=] { return std::make_unique<Noise>(discrete); }, {.count = 2, .max_steps = 3});
  };
}

inline ModulePtr steps_of(const std::string& modules, const Specs& inputs = noise(true)()->specs()) {
  return parse_module("{type: sequential, modules: [" + modules + "]}", inputs);
}

inline const std::string kStandardize = "{type: standardize, in_keys: [obs]},";
inline const std::string kChooser = "{type: discrete_actor, in_keys: [obs, legal], hidden: [8], actions: 4},";
inline const std::string kPusher =
    "{type: continuous_actor, in_keys: [obs], hidden: [8], actions: 2, low: [-1, 0], high: [3, 0.5]";
inline const std::string kCritic = "{type: value_head, in_keys: [obs], hidden: [8], activation: tanh}";

inline Metrics take_step(Algorithm& algorithm, int64_t index) {
  TrainStep step(index, 4);
  return algorithm.step(step);
}

/// A step of warm-up, and then one of two updates.
inline const rl::OffPolicyOptions kReplay{.rollout = 20,
                                          .updates = 2,
                                          .rounds = 1,
                                          .warmup = 40,
                                          .capacity = 100,
                                          .gamma = 0.9,
                                          .n_step = 2,
                                          .priority_alpha = 0.6,
                                          .priority_beta = 1,
                                          .tau = 0.3};

}  // namespace tensordict::testing
