#pragma once

#include <tensordict/models/runs.h>

namespace tensordict::detail {

/// Runs that differ in their seeds, and in nothing else.
struct SeedGroup {
  std::string name{};
  std::vector<const RunRecord*> runs{};
  /// Those that its means are over: the finished ones, if it has any.
  std::vector<const RunRecord*> counted{};

  /// Of the runs for which that result is finite.
  Estimate estimate(const std::string& result) const;
};

/// In the order of their first runs. A run that repeats another's seeds is no further sample, so it goes elsewhere.
std::vector<SeedGroup> group_by_seeds(const std::vector<RunRecord>& runs);

}  // namespace tensordict::detail
