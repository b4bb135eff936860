#pragma once

#include <chrono>
#include <csignal>
#include <utility>
#include <vector>

namespace tensordict::detail {

/// Turns the first Ctrl-C, SIGTERM or hang-up into a request to stop, for as long as it lives. A second Ctrl-C ends the
/// program at once, and so does SIGTERM after a grace period, since a rank may wait for another for ever.
/// A closed pipe is then an error of the write, and does not end the program.
class Interruptions {
 public:
  Interruptions();
  Interruptions(const Interruptions&) = delete;
  Interruptions& operator=(const Interruptions&) = delete;
  ~Interruptions();

  /// Call after each step. The grace period grows with the longest time between two calls.
  bool should_stop();
  /// Adds the time that a checkpoint of this many parameters may take on a slow disk.
  void allow_for_saving(double parameters);
  /// Does away with the grace period, for a program that waits only for children which have their own.
  void wait_without_limit();

 private:
  void handle(int number, void (*handler)(int));
  void set_grace();

  std::vector<std::pair<int, void (*)(int)>> before_;
  std::chrono::steady_clock::time_point last_call_ = std::chrono::steady_clock::now();
  double longest_seconds_ = 0;
  double saving_seconds_ = 0;
  bool is_limited_ = true;
};

}  // namespace tensordict::detail
