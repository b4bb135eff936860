// A step of 8 of Gymnasium's instances, through the bridge. `peers/gymnasium_steps.py` takes the same in Python alone.
// With these actions no episode ends.

#include <tensordict/models/rl/python/environments.h>

#include <ATen/Parallel.h>
#include <ATen/ops/ones.h>

#include "../interleave.h"

namespace {

using namespace tensordict;

constexpr int64_t kInstances = 8;

void bridge(benchmark::State& state, const char* id) {
  at::set_num_threads(1);
  const auto environment = rl::make_gymnasium({.id = id, .count = kInstances, .max_steps = 0});
  std::vector<rl::Start> starts(kInstances);
  for (int64_t i = 0; i < kInstances; ++i) starts[i] = {i, static_cast<std::uint64_t>(i)};
  environment->reset(starts);
  Spec spec = environment->actions().spec();
  spec.shape.insert(spec.shape.begin(), kInstances);
  const TensorDict actions({{"action", at::ones(spec.shape, spec.dtype)}}, {kInstances});
  const auto step = [&](std::size_t /*call*/) { return environment->step(actions); };
  bench::Timer timer;
  for ([[maybe_unused]] auto turn : state) timer.take_turn(step);
  state.counters["bridged_us"] = timer.median_us();
}

BENCHMARK_CAPTURE(bridge, MountainCar, "MountainCar-v0")->Iterations(201);
BENCHMARK_CAPTURE(bridge, Pendulum, "Pendulum-v1")->Iterations(201);

}  // namespace

BENCHMARK_MAIN();
