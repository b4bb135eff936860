#pragma once

#include <tensordict/models/registry.h>
#include <tensordict/models/train/cluster.h>
#include <tensordict/models/train/metrics.h>

namespace tensordict::detail {

struct TrainOptions {
  std::filesystem::path folder;
  bool resume = false;
  /// Asked before each step. Once it says yes, that step ends with a checkpoint and `train` returns.
  std::function<bool()> should_stop = [] { return false; };
  Cluster cluster{};
};

struct TrainResult {
  bool finished = false;
  StepRecord last;  // The leader's has the evaluation.
};

/// Trains what `root` describes. Writes nothing before all of it has been checked.
TrainResult train(const Config& root, const Registry& registry, const TrainOptions& options);

}  // namespace tensordict::detail
