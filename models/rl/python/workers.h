#pragma once

// The processes that share a batch of Python's environments.

#include <tensordict/models/rl/column.h>
#include <tensordict/models/rl/python/environments.h>
#include <tensordict/models/rl/python/process.h>

#include <deque>

namespace tensordict::rl::internal {

/// What Python says of an environment.
struct PythonSpaces {
  Specs specs{};
  ActionSpace actions{};
  int64_t agents = 0;
  double pictures_per_second = 0;
  Keys unbounded{};  // the actions that `action_bound` applies to

  bool operator==(const PythonSpaces&) const = default;
};

/// Decides when to wait without sleeping. Waking a core can take longer than a step, but where the other side needs
/// this very core, the wait is lost. So each wait that fails doubles the pause before the next try.
class SpinPolicy {
 public:
  bool should_try() {
    if (pause_ == 0) return true;
    --pause_;
    return false;
  }
  void note(bool succeeded);

 private:
  int64_t pause_ = 0;
  double next_pause_ = 0;
};

/// After an exception, it is fit only to be destroyed.
class PythonWorkers {
 public:
  /// They import `library` and the user's module, which this does not wait for.
  PythonWorkers(const std::string& library, const PythonOptions& options, const SharedMemory& memory);
  PythonWorkers(const PythonWorkers&) = delete;
  PythonWorkers& operator=(const PythonWorkers&) = delete;
  ~PythonWorkers();

  /// Makes the instances, unless that has been done.
  const PythonSpaces& spaces();
  /// Says where in the memory, which begins at `base`, the columns lie.
  void connect(const std::vector<Column>& columns, const std::byte* base);
  bool is_connected() const { return is_connected_; }

  /// Of the instances that are `chosen`, which is also the column of that name.
  void reset(std::span<const bool> chosen) { run('r', 'R', chosen); }
  void step(std::span<const bool> chosen) { run('s', 'S', chosen); }
  at::Tensor picture(int64_t instance);

 private:
  int64_t first_of(std::size_t worker) const;
  double time_to_start() const;
  void run(char letter, char letter_to_stay_awake, std::span<const bool> chosen);

  int64_t count_;
  int64_t workers_;
  double timeout_;
  bool has_spare_core_;
  std::deque<PythonProcess> processes_;
  std::vector<PythonProcess*> at_work_;
  std::optional<PythonSpaces> spaces_;
  bool is_connected_ = false;
  SpinPolicy spin_;
  PythonProcess::Clock::time_point last_reply_;
};

}  // namespace tensordict::rl::internal
