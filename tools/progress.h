#pragma once

#include <tensordict/models/train.h>

#include <chrono>
#include <deque>

namespace tensordict::detail {

/// Tells of a run on stderr: on a terminal in one line that is redrawn, and elsewhere in a plain line now and then.
class Progress {
 public:
  explicit Progress(const Trainer& trainer);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() { clear(); }

  /// Call after each step.
  void update(int64_t step, const Metrics& metrics);
  /// Removes the redrawn line, to make room for a message.
  static void clear();

 private:
  using Clock = std::chrono::steady_clock;

  static inline bool drawn_ = false;
  const Trainer* trainer_;
  int64_t first_step_;
  bool on_terminal_;
  std::deque<double> losses_;  // the latest
  Clock::time_point started_ = Clock::now();
  Clock::time_point shown_ = started_;
};

/// "validation loss 1.898, accuracy 99.4%", and any other results by their names.
std::string describe_evaluation(const Metrics& evaluation);

/// Logs a warning of the library's.
void log_warning(const std::string& message);

}  // namespace tensordict::detail
