// Replay and advantages, on steps as a collector gives them.

#include <catch2/catch_test_macros.hpp>

#include "acting.h"

namespace tensordict::collected_steps_test {

using testing::always;
using testing::builtin_environment;

TEST_CASE("n-step rows, slices and advantages stay within an instance when steps are flattened") {
  // The instances show the same, and pay 1 and 100.
  struct Paying : rl::Simulator {
    explicit Paying(float pay) : pay(pay) {}
    rl::Spaces spaces() const override { return {.observations = 1, .choices = 2}; }
    void reset(std::uint64_t /*seed*/, std::span<float> obs) override { obs[0] = 0; }
    rl::Outcome step(std::span<const float> /*action*/, std::span<float> /*obs*/) override { return {.reward = pay}; }
    float pay;
  };
  int made = 0;
  rl::Collector collector(
      rl::make_environment([&] { return std::make_unique<Paying>(made++ == 0 ? 1 : 100); }, {.count = 2}),
      always(at::scalar_tensor(0, at::kLong)));
  rl::ReplayBuffer buffer({.capacity = 100, .gamma = 1, .n_step = 3});
  for (int round = 0; round < 5; ++round) buffer.extend(collector.collect(4).flatten());
  CHECK(at::isin(buffer.sample(500).get({"next", "reward"}), at::tensor({1.F, 2.F, 3.F, 100.F, 200.F, 300.F}))
            .all()
            .item<bool>());
  CHECK(buffer.sample_slices(100, 3).get({"next", "reward"}).diff().eq(0).all().item<bool>());

  TensorDict steps = collector.collect(2).flatten();
  rl::gae(steps.set("value", at::zeros({4})).set({"next", "value"}, at::zeros({4})), {.gamma = 1, .lambda = 1});
  CHECK(steps.get("return").equal(at::tensor({2.F, 1.F, 200.F, 100.F})));
}

TEST_CASE("an n-step row does not go on to an observation that did not follow it") {
  rl::Collector collector(builtin_environment("{type: pendulum, count: 2}"), always(at::zeros({1})));
  rl::ReplayBuffer buffer({.capacity = 8, .gamma = 0.5, .n_step = 8});
  const TensorDict steps = collector.collect(4).select({"obs", "next"});
  buffer.extend(steps.flatten());
  const TensorDict rows = buffer.sample(100);
  const at::Tensor is_first = at::isin(rows.get("obs").select(1, 2), steps.get("obs")[0]);
  CHECK(at::isin(rows.get({"next", "obs"}).select(1, 2), steps.get({"next", "obs"})[0]).equal(is_first));
}

}  // namespace tensordict::collected_steps_test
