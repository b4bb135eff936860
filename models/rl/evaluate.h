#pragma once

#include <tensordict/models/dataset.h>
#include <tensordict/models/rl/collector.h>

#include <filesystem>

namespace tensordict::rl {

struct EvaluationOptions {
  static constexpr int64_t kMostEpisodes = 100'000'000;

  int64_t episodes = 100;
  /// Episode i begins from the seed `seed + i`, however many instances there are.
  std::uint64_t seed = 0;
  /// An episode that has not ended after this many steps counts with what it has earned.
  int64_t max_steps = 100'000;
  bool accelerate = true;
  /// A .gif file for the first episode: what `Environment::render` shows at its start and after each step.
  std::filesystem::path video{};
  /// Where `save_as` puts the steps, a row each and episode by episode: a Collector's without the recurrent state and
  /// the instance, with their `episode` and the `return` from there to its end.
  std::filesystem::path output{};
};

/// Whole episodes of `policy` in evaluation mode, in the order of their seeds. It changes neither the policy nor
/// LibTorch's generators, but it resets `environment`: pass another than the one that training uses.
/// Files appear only once all has gone well.
std::vector<Episode> evaluate(Environment& environment, const ModulePtr& policy, const EvaluationOptions& options = {});

/// The mean `return` and `episode_length`.
Metrics mean_results(const std::vector<Episode>& episodes);

}  // namespace tensordict::rl
