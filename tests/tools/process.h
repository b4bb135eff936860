#pragma once

// Runs a program, so that a test can kill it or cap what it may use.

#include <catch2/catch_test_macros.hpp>

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <optional>
#include <thread>
#include <vector>

#include "support/files.h"

namespace tensordict::testing {

using Arguments = std::vector<std::string>;

inline Arguments operator+(Arguments a, const Arguments& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

/// A shell to put in front of each MPI rank. It writes its process id to `prefix`.RANK, and then becomes the rank.
inline Arguments noting_ids(const std::filesystem::path& prefix) {
  return {"/bin/sh", "-c", R"(echo $$ > "$0.${PMI_RANK:-$OMPI_COMM_WORLD_RANK}"; exec "$@")", prefix};
}

class Process {
 public:
  Process(Arguments arguments, const std::filesystem::path& log) {
    std::vector<char*> argv;
    for (std::string& argument : arguments) argv.push_back(argument.data());
    argv.push_back(nullptr);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log.c_str(), O_WRONLY | O_CREAT | O_TRUNC, 0666);
    posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
    const int error = posix_spawn(&id_, argv[0], &actions, nullptr, argv.data(), environ);
    posix_spawn_file_actions_destroy(&actions);
    REQUIRE(error == 0);
  }
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process() { end(SIGKILL); }

  /// Returns once the run has logged `step`, or the process has ended.
  void await_step(const std::filesystem::path& run, int64_t step) {
    while (!status_ && !(std::filesystem::exists(run / "metrics.jsonl") &&
                         std::ranges::count(read_text(run / "metrics.jsonl"), '\n') >= step)) {
      std::this_thread::sleep_for(std::chrono::microseconds(500));
      if (int status = 0; waitpid(id_, &status, WNOHANG) == id_) status_ = status;
    }
  }

  /// Sends a signal (0 for none) and waits. Returns the exit status, or -1 if a signal ended the process.
  int end(int signal) {
    if (!status_) {
      kill(id_, signal);
      waitpid(id_, &status_.emplace(), 0);
    }
    return WIFEXITED(*status_) ? WEXITSTATUS(*status_) : -1;
  }

 private:
  pid_t id_ = 0;
  std::optional<int> status_;
};

}  // namespace tensordict::testing
