#pragma once

#include <tensordict/models/rl/collector.h>

namespace tensordict::rl {

struct EvaluationOptions {
  static constexpr int64_t kMostEpisodes = 100'000'000;

  int64_t episodes = 100;
  /// Episode i begins from the seed `seed + i`, however many instances there are.
  std::uint64_t seed = 0;
  /// An episode that has not ended after this many steps counts with what it has earned.
  int64_t max_steps = 100'000;
  bool accelerate = true;
};

/// Whole episodes of `policy` in evaluation mode, in the order of their seeds. It changes neither the policy nor
/// LibTorch's generators, but it resets `environment`: pass another than the one that training uses.
std::vector<Episode> evaluate(Environment& environment, const ModulePtr& policy, const EvaluationOptions& options = {});

}  // namespace tensordict::rl
