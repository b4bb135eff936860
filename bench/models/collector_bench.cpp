// What a collector gains from accelerating its policy, and from stepping slow simulators on two threads.
// A call collects 8 steps of 8 instances.

#include <tensordict/models/modules.h>
#include <tensordict/models/rl.h>

#include <ATen/Parallel.h>

#include <cmath>

#include "../interleave.h"

namespace {

using namespace tensordict;

constexpr int64_t kInstances = 8;
constexpr int64_t kSteps = 8;

/// A pendulum without a goal, whose step takes as long as its number of substeps.
class Swing : public rl::Simulator {
 public:
  explicit Swing(int64_t substeps) : substeps_(substeps) {}

  rl::Spaces spaces() const override { return {.observations = 2, .low = {-1}, .high = {1}}; }
  void reset(std::uint64_t seed, std::span<float> obs) override {
    obs[0] = angle_ = static_cast<float>(rl::Random(seed).uniform(-1, 1));
    obs[1] = spin_ = 0;
  }
  rl::Outcome step(std::span<const float> action, std::span<float> obs) override {
    const float seconds = 0.05F / static_cast<float>(substeps_);
    float angle = angle_;
    float spin = spin_;
    for (int64_t i = 0; i < substeps_; ++i) {
      spin += (action[0] - std::sin(angle)) * seconds;
      angle += spin * seconds;
    }
    obs[0] = angle_ = angle;
    obs[1] = spin_ = spin;
    return {};
  }

 private:
  int64_t substeps_;
  float angle_ = 0;
  float spin_ = 0;
};

/// The baseline is a collector without `accelerate`, or else without `parallel`.
void compare_collectors(benchmark::State& state, int64_t substeps, bool baseline_accelerates) {
  const auto swings = [&](bool parallel) {
    return rl::make_environment([&] { return std::make_unique<Swing>(substeps); },
                                {.count = kInstances, .max_steps = 200, .parallel = parallel});
  };
  const ModulePtr policy =
      parse_module("{type: continuous_actor, in_keys: [obs], hidden: [64, 64], actions: 1}", swings(false)->specs());
  rl::Collector theirs(swings(false), policy, {.accelerate = baseline_accelerates});
  rl::Collector ours(swings(true), policy);
  const TensorDict their_steps = theirs.collect(kSteps);
  const TensorDict our_steps = ours.collect(kSteps);
  if (!our_steps.get("action").allclose(their_steps.get("action"), 1e-4, 1e-4)) state.SkipWithError("the sides differ");
  bench::compare(
      state, [&](std::size_t /*call*/) { return theirs.collect_out(their_steps), 0; },
      [&](std::size_t /*call*/) { return ours.collect_out(our_steps), 0; });
  state.counters["frames_a_second"] = 1e6 * kInstances * kSteps / state.counters["tensordict_us"];
}

void accelerated(benchmark::State& state) {
  at::set_num_threads(1);
  compare_collectors(state, 1, /*baseline_accelerates=*/false);
}

void two_threads(benchmark::State& state) {
  at::set_num_threads(2);
  compare_collectors(state, state.range(0), /*baseline_accelerates=*/true);
}

BENCHMARK(accelerated)->Iterations(31);
BENCHMARK(two_threads)->ArgName("substeps")->Arg(1)->Arg(100)->Arg(300)->Arg(3000)->Iterations(11);

}  // namespace

BENCHMARK_MAIN();
