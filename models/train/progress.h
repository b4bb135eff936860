#pragma once

#include <tensordict/models/train/metrics.h>

#include <chrono>

namespace tensordict::detail {

/// Tells of a run on stderr: on a terminal in one line that is redrawn, and elsewhere in a plain line now and then.
class Progress {
 public:
  Progress(int64_t first_step, int64_t steps);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() { clear(); }

  /// Call after each step.
  void update(const History& history);
  /// Removes the redrawn line, to make room for a message.
  void clear();

 private:
  using Clock = std::chrono::steady_clock;

  int64_t first_step_;
  int64_t steps_;
  bool on_terminal_;
  bool drawn_ = false;
  Clock::time_point started_ = Clock::now();
  Clock::time_point shown_ = started_;
};

/// "validation loss 1.898, accuracy 99.4%", as far as the record has them.
std::string describe_evaluation(const StepRecord& record);

}  // namespace tensordict::detail
