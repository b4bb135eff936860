#include <tensordict/core/error.h>
#include <tensordict/core/support/message.h>
#include <tensordict/tools/child.h>
#include <tensordict/tools/commands/command.h>

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>
#include <iostream>
#include <thread>

namespace tensordict::detail {
namespace {

constexpr std::array kStoppingSignals{SIGINT, SIGTERM, SIGHUP, SIGALRM};

sigset_t stopping_signals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int number : kStoppingSignals) sigaddset(&signals, number);
  return signals;
}

void flush_output() {
  std::cout.flush();
  std::fflush(nullptr);
}

void print_to(const std::filesystem::path& log) {
  const int file = open(log.c_str(), O_WRONLY | O_CREAT | O_APPEND, 0666);
  if (file < 0) throw std::system_error(errno, std::generic_category(), "cannot write " + log.string());
  dup2(file, STDOUT_FILENO);
  dup2(file, STDERR_FILENO);
  close(file);
  start_log();
}

}  // namespace

struct Child::Report {
  bool is_written = false;
  Result::Sort sort = Result::Sort::Failure;
  std::array<char, 8192> text{};
};

Child::Child(const std::function<std::string()>& job, const std::filesystem::path& log) {
  void* const memory = mmap(nullptr, sizeof(Report), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  report_ = new (memory) Report();
  flush_output();
  // A signal must wait until the child has dropped this process's handlers.
  const sigset_t signals = stopping_signals();
  sigset_t before;
  pthread_sigmask(SIG_BLOCK, &signals, &before);
  const pid_t parent = getpid();
  id_ = fork();
  const int code = errno;
  if (id_ == 0) {
    for (const int number : kStoppingSignals) {
      if (std::signal(number, SIG_DFL) == SIG_IGN && number == SIGHUP) std::signal(number, SIG_IGN);  // under nohup
    }
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (id_ == 0) work(job, log, parent);
  if (id_ < 0) {
    munmap(memory, sizeof(Report));
    throw std::system_error(code, std::generic_category(), "cannot start a process");
  }
}

void Child::work(const std::function<std::string()>& job, const std::filesystem::path& log, pid_t parent) const {
  const auto run = [&] {
    Result result;
    try {
      if (!log.empty()) print_to(log);
      result = {Result::Sort::Done, job()};
    } catch (const Error& error) {
      result = {Result::Sort::BadInput, error.what()};
    } catch (const std::exception& error) {
      result.text = plain_message(error);
    }
    if (!log.empty())
      std::fprintf(stderr, "%s%s\n", result.sort == Result::Sort::Done ? "" : "error: ", result.text.c_str());
    flush_output();
    report_->sort = result.sort;
    result.text.copy(report_->text.data(), report_->text.size() - 1);
    report_->is_written = true;
    _exit(0);
  };
  try {
    // GCC's OpenMP keeps a pool of workers for each thread, and a fork leaves this thread's behind.
    std::thread(run).detach();
  } catch (const std::system_error&) {
    _exit(1);
  }
  while (getppid() == parent) std::this_thread::sleep_for(std::chrono::milliseconds(100));
  kill(getpid(), SIGTERM);
  for (;;) pause();
}

Child::~Child() {
  stop();
  while (id_ > 0 && waitpid(id_, nullptr, 0) < 0 && errno == EINTR) {
  }
  munmap(report_, sizeof(Report));
}

void Child::stop() const {
  if (id_ > 0) kill(id_, SIGTERM);
}

std::optional<Child::Result> Child::poll() {
  int status = 0;
  if (id_ > 0 && waitpid(id_, &status, WNOHANG) == 0) return std::nullopt;
  id_ = 0;
  if (report_->is_written) return Result{report_->sort, report_->text.data()};
  return Result{.text = WIFSIGNALED(status) ? c10::str("a signal ended its process: ", strsignal(WTERMSIG(status)))
                                            : c10::str("its process exited with status ", WEXITSTATUS(status))};
}

}  // namespace tensordict::detail
