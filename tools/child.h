#pragma once

#include <sys/types.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>

namespace tensordict::detail {

/// A copy of this process that does one job, so it has the program's own types, and its crash harms no other job.
/// It is sent SIGTERM if this process ends first.
class Child {
 public:
  struct Result {
    enum class Sort : std::uint8_t { Done, BadInput, Failure };
    Sort sort = Sort::Failure;
    std::string text{};  // what the job returned, or what went wrong
  };

  /// With a `log`, what the job prints is added to that file.
  explicit Child(const std::function<std::string()>& job, const std::filesystem::path& log = {});
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  /// Stops it, and waits for that.
  ~Child();

  /// Sends it SIGTERM.
  void stop() const;
  /// Nothing while it runs.
  std::optional<Result> poll();

 private:
  struct Report;

  [[noreturn]] void work(const std::function<std::string()>& job, const std::filesystem::path& log, pid_t parent) const;

  Report* report_;  // in memory that both share
  pid_t id_ = 0;    // 0 once it has ended
};

}  // namespace tensordict::detail
