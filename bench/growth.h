#pragma once

// How an operation's time grows with its workload, beside the growth of a baseline.

#include <functional>
#include <string>

#include "interleave.h"

namespace tensordict::bench {

struct Sides {
  std::string size;  ///< What this workload has ten times as much of as the first.
  std::function<void()> baseline;
  std::function<void()> subject;
};

/// All sides of all sizes take turns. `ratio` is this library's time over the baseline's on the first workload.
/// For each other, `10x_SIZE` is the same ratio there, and `SIZE_growth` is one ratio over the other: at 1, the two
/// grow alike.
inline void compare_growth(benchmark::State& state, const std::vector<Sides>& sizes) {
  std::vector<Timer> theirs(sizes.size());
  std::vector<Timer> ours(sizes.size());
  const auto take_turn = [](Timer& timer, const std::function<void()>& side) {
    const auto call = [&](std::size_t /*call*/) { return side(), 0; };
    timer.take_turn(call);
  };
  for ([[maybe_unused]] auto turn : state) {
    for (std::size_t i = 0; i < sizes.size(); ++i) {
      take_turn(theirs[i], sizes[i].baseline);
      take_turn(ours[i], sizes[i].subject);
    }
  }
  const auto ratio = [&](std::size_t i) { return ours[i].median_us() / theirs[i].median_us(); };
  state.counters["tensordict_us"] = ours[0].median_us();
  state.counters["ratio"] = ratio(0);
  for (std::size_t i = 1; i < sizes.size(); ++i) {
    state.counters["10x_" + sizes[i].size] = ratio(i);
    state.counters[sizes[i].size + "_growth"] = ratio(i) / ratio(0);
  }
}

}  // namespace tensordict::bench
