#pragma once

// The parts of scheduling that an export shares with a plan.

#include <tensordict/nn/plan/plan.h>

namespace tensordict::detail {

/// The steps that have an effect, or that an `is_needed` buffer depends on.
std::vector<PlanStep> needed_steps(std::vector<PlanStep> steps, std::vector<bool> is_needed);

/// Hands out the first gap that fits.
class ArenaLayout {
 public:
  /// Where so many bytes may lie from the moment `now`, which never goes back, to the moment `until`.
  int64_t take(int64_t bytes, std::size_t now, std::size_t until);
  int64_t size() const { return size_; }

 private:
  struct Taken {
    int64_t start;
    int64_t end;
    std::size_t until;
  };
  std::vector<Taken> taken_;
  int64_t size_ = 0;
};

}  // namespace tensordict::detail
