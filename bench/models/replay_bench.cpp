// Sampling 256 rows from a full replay buffer of a million, on one thread, and the memory that the buffer takes.
// That memory is the growth of the process's peak, so only the first benchmark of a process measures it.

#include <tensordict/models/rl/replay_buffer.h>

#include <ATen/Parallel.h>
#include <ATen/ops/rand.h>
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
double microseconds_of(const Call& call) {
  constexpr int kCalls = 5000;
  std::vector<double> rounds(7);
  for (double& round : rounds) {
    round = bench::microseconds([&] {
      for (int i = 0; i < kCalls; ++i) call();
    });
  }
  return bench::median(rounds) / kCalls;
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

}  // namespace

BENCHMARK_MAIN();
