// Sampling 256 rows from a full replay buffer of a million, on one thread, and the memory that the buffer takes.
// `replay_pixels` does so for 32 rows of four stacked frames of 84 by 84, and needs 8 GB for a million.
// That memory is the growth of the process's peak, so only the first benchmark of a process measures it:
// choose one with --benchmark_filter.

#include <tensordict/models/rl/replay_buffer.h>

#include <ATen/Parallel.h>
#include <ATen/ops/rand.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/zeros.h>
#include <benchmark/benchmark.h>

#include <sys/resource.h>

#include "../interleave.h"

namespace {

using namespace tensordict;

constexpr int64_t kRows = 1'000'000;
constexpr int64_t kBatch = 256;

double peak_bytes() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
#ifdef __APPLE__
  return static_cast<double>(usage.ru_maxrss);
#else
  return static_cast<double>(usage.ru_maxrss) * 1024;
#endif
}

TensorDict make_steps(int64_t count, int64_t observations, int64_t actions) {
  const at::Tensor obs = at::rand({count, observations});
  const at::Tensor flags = at::zeros({count}, at::kBool);
  return TensorDict({{"obs", obs},
                     {"action", at::rand({count, actions})},
                     {"is_init", flags},
                     {{"next", "obs"}, obs + 1},
                     {{"next", "reward"}, at::rand({count})},
                     {{"next", "terminated"}, flags},
                     {{"next", "truncated"}, flags},
                     {{"next", "done"}, flags}},
                    {count});
}

/// The median of several rounds, as for the peer.
template <class Call>
double microseconds_of(const Call& call, int calls = 5000) {
  std::vector<double> rounds(7);
  for (double& round : rounds) {
    round = bench::microseconds([&] {
      for (int i = 0; i < calls; ++i) call();
    });
  }
  return bench::median(rounds) / calls;
}

void replay(benchmark::State& state) {
  at::set_num_threads(1);
  const TensorDict steps = make_steps(1000, state.range(0), state.range(1));
  double data = 0;
  for (const Value& leaf : steps.values(Scope::Leaves)) data += static_cast<double>(leaf.tensor().nbytes());
  data *= static_cast<double>(kRows) / static_cast<double>(steps.numel());

  const double before = peak_bytes();
  rl::ReplayBuffer buffer({.capacity = kRows, .alpha = state.range(2) == 1 ? 0.6 : 0});
  while (buffer.size() < kRows) buffer.extend(steps);
  const TensorDict out = buffer.sample(kBatch);
  for ([[maybe_unused]] auto iteration : state) {
    state.counters["sample_us"] = microseconds_of([&] { benchmark::DoNotOptimize(buffer.sample(kBatch)); });
    state.counters["sample_out_us"] = microseconds_of([&] { buffer.sample_out(out); });
  }
  state.counters["memory_over_data"] = (peak_bytes() - before) / data;
  if (!out.get({"next", "obs"}).equal(out.get("obs") + 1)) state.SkipWithError("a sample mixes up its rows");
}

// The steps of the pendulum and of the hopper.
BENCHMARK(replay)
    ->ArgNames({"observations", "actions", "prioritised"})
    ->ArgsProduct({{3}, {1}, {0, 1}})
    ->ArgsProduct({{11}, {3}, {0, 1}})
    ->Iterations(1);

/// An episode as `frames: 4` shows it.
TensorDict make_episode(int64_t length) {
  constexpr int64_t kFrames = 4;
  const at::Tensor frames = at::randint(256, {length + kFrames, 84, 84}, at::kByte);
  frames.narrow(0, 0, kFrames - 1).copy_(frames[kFrames - 1]);
  const at::Tensor stacks = frames.unfold(0, kFrames, 1).permute({0, 3, 1, 2}).contiguous();
  return make_steps(length, 1, 1)
      .set("obs", stacks.narrow(0, 0, length))
      .set({"next", "obs"}, stacks.narrow(0, 1, length));
}

void replay_pixels(benchmark::State& state) {
  at::set_num_threads(1);
  const TensorDict steps = make_episode(500);
  const double before = peak_bytes();
  rl::ReplayBuffer buffer({.capacity = state.range(0)});
  // Past the end, so that old frames have had to go.
  const int64_t episodes = state.range(0) * 5 / 4 / steps.numel();
  const double filling = bench::microseconds([&] {
    for (int64_t i = 0; i < episodes; ++i) buffer.extend(steps);
  });
  const TensorDict out = buffer.sample(32);
  for ([[maybe_unused]] auto iteration : state) {
    state.counters["sample_out_us"] = microseconds_of([&] { buffer.sample_out(out); }, 200);
  }
  state.counters["extend_us_per_row"] = filling / static_cast<double>(episodes * steps.numel());
  state.counters["memory_gb"] = (peak_bytes() - before) / 1e9;
  if (!out.get({"next", "obs"}).narrow(1, 0, 3).equal(out.get("obs").narrow(1, 1, 3))) {
    state.SkipWithError("a sample mixes up its frames");
  }
}

BENCHMARK(replay_pixels)->ArgName("rows")->Arg(100'000)->Arg(kRows)->Iterations(1);

}  // namespace

BENCHMARK_MAIN();
