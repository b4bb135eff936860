#pragma once

// A Python process that runs `bridge_main.py`, and the memory that it shares. Neither has a file.

#include <sys/types.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

namespace tensordict::rl::internal {

/// Closes its descriptor, which no other program inherits.
class Descriptor {
 public:
  Descriptor() = default;
  /// Takes what a system call has returned, and throws if that failed.
  explicit Descriptor(int opened);
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  int number() const { return number_; }

 private:
  int number_ = -1;
};

/// Memory that is empty until it is mapped.
class SharedMemory {
 public:
  SharedMemory();

  /// Gives it a size. The zeros stay valid for as long as the result is held.
  std::shared_ptr<std::byte> map(std::size_t bytes) const;
  int descriptor() const { return file_.number(); }

 private:
  Descriptor file_;
};

class PythonProcess {
 public:
  using Clock = std::chrono::steady_clock;

  /// Starts `python`, which is as `PythonOptions` has it, and does not wait for it. Throws ConfigError if it is
  /// missing.
  PythonProcess(const std::string& python, const SharedMemory& columns);
  PythonProcess(const PythonProcess&) = delete;
  PythonProcess& operator=(const PythonProcess&) = delete;
  /// Gives it a few seconds to close its environments, then kills it and all that it has started.
  ~PythonProcess();

  /// Neither fails: `receive` tells of a process that has ended.
  void order(char letter);
  void send(std::string_view message);
  /// Lets it begin to end.
  void dismiss();

  /// Waits for a reply without sleeping. Returns whether one came in time.
  bool spin_until(Clock::time_point deadline) const;
  /// The next reply. Throws an Error that names the instance at work if the process reports one, ends, or spends more
  /// than `timeout` seconds on one instance (0 for no limit).
  std::string receive(double timeout);

 private:
  void write(std::string_view bytes);
  void read(char* data, std::size_t size, double timeout);
  bool is_readable(int milliseconds) const;
  bool has_ended() const;
  /// Kills its group. Returns how it ended, as `waitpid` says.
  int finish();
  int64_t instance_at_work() const;
  [[noreturn]] void fail(const std::string& reason) const;

  std::string program_;
  pid_t id_ = 0;
  Descriptor channel_;
  Descriptor lifeline_;
  std::shared_ptr<std::byte> progress_;
  bool has_orders_ = false;
};

}  // namespace tensordict::rl::internal
