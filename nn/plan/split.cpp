#include <tensordict/nn/plan/plan.h>

#include <algorithm>

namespace tensordict::detail {

Plan::Split Plan::split(std::vector<bool> changes) const {
  std::vector<const PlanStep*> steps;
  for (const Pass& pass : passes_) {
    for (const Placed& placed : pass.steps) steps.push_back(&placed.step);
  }
  changes.resize(buffers_.size());
  const auto varies = [&](const PlanStep& step) {
    return step.is_ordered || std::ranges::any_of(step.uses, [&](const Use& use) -> bool {
             return use.buffer != kNoBuffer && changes[use.buffer];
           });
  };
  // A buffer changes if a step that varies writes to it, or has read it before it is written to.
  for (bool has_spread = true; std::exchange(has_spread, false);) {
    std::vector<bool> was_read(changes.size());
    for (const PlanStep* step : steps) {
      const bool is_varying = varies(*step);
      for (const Use& use : step->uses) {
        if (use.buffer == kNoBuffer || changes[use.buffer]) continue;
        if (use.writes && (is_varying || was_read[use.buffer])) has_spread = changes[use.buffer] = true;
        if (is_varying) was_read[use.buffer] = true;
      }
    }
  }

  std::vector<bool> is_bound(buffers_.size());
  for (const Bound& bound : bound_) is_bound[bound.buffer] = true;
  std::vector<PlanStep> once, again;
  std::vector<std::pair<BufferId, int64_t>> kept;
  for (const PlanStep* step : steps) (varies(*step) ? again : once).push_back(*step);
  for (const PlanStep& step : again) {
    for (const Use& use : step.uses) {
      if (use.buffer == kNoBuffer || changes[use.buffer] || is_bound[use.buffer] ||
          buffers_[use.buffer].constant.defined())
        continue;
      is_bound[use.buffer] = true;
      kept.emplace_back(use.buffer, buffers_[use.buffer].bytes);
    }
  }
  return {
      {std::move(once), buffers_, is_bound}, {std::move(again), buffers_, is_bound}, std::move(kept), buffers_.size()};
}

}  // namespace tensordict::detail
