#pragma once

// A shared machine's speed drifts, so the sides of a comparison take short turns, and each reports its median.

#include <benchmark/benchmark.h>

#include <algorithm>
#include <chrono>
#include <vector>

namespace tensordict::bench {

inline double median(std::vector<double> values) {
  std::ranges::nth_element(values, values.begin() + std::ssize(values) / 2);
  return values[values.size() / 2];
}

template <class Action>
double microseconds(Action action) {
  const auto start = std::chrono::steady_clock::now();
  action();
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
}

class Timer {
 public:
  /// Calls `action` a few times, with the number of its calls so far.
  template <class Action>
  void take_turn(Action& action) {
    constexpr std::size_t kCalls = 32;
    const std::size_t done = times_.size() * kCalls;
    const double elapsed = microseconds([&] {
      for (std::size_t i = 0; i < kCalls; ++i) benchmark::DoNotOptimize(action(done + i));
    });
    times_.push_back(elapsed / kCalls);
  }

  double median_us() const { return median(times_); }

 private:
  std::vector<double> times_;
};

/// Reports the median time of one call of each side, and `speedup`, the baseline's time over this library's.
template <class Baseline, class Subject>
void compare(benchmark::State& state, Baseline baseline, Subject subject) {
  Timer theirs;
  Timer ours;
  for ([[maybe_unused]] auto turn : state) {
    theirs.take_turn(baseline);
    ours.take_turn(subject);
  }
  state.counters["baseline_us"] = theirs.median_us();
  state.counters["tensordict_us"] = ours.median_us();
  state.counters["speedup"] = theirs.median_us() / ours.median_us();
}

}  // namespace tensordict::bench
