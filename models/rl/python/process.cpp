#include <tensordict/core/error.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/rl/python/process.h>

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <sstream>
#include <thread>

#ifdef __APPLE__
extern char** environ;
#endif

namespace tensordict::rl::internal {
namespace {

#ifdef __linux__
int open_memory() { return memfd_create("tensordict", MFD_CLOEXEC); }
constexpr int kChannelType = SOCK_STREAM | SOCK_CLOEXEC;
int open_pipe(int* ends) { return pipe2(ends, O_CLOEXEC); }

/// When the other end of `pipe` closes, as it does however this program ends, the kernel kills the group. That needs no
/// turn of a child that hangs and, unlike PR_SET_PDEATHSIG, does not happen when merely a thread ends.
void kill_at_close(int pipe, pid_t group) {
  fcntl(pipe, F_SETOWN, -group);
  fcntl(pipe, F_SETSIG, SIGKILL);
  fcntl(pipe, F_SETFL, O_ASYNC);
}
#else
int open_memory() {
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::tmpfile(), std::fclose);
  return file ? dup(fileno(file.get())) : -1;
}
constexpr int kChannelType = SOCK_STREAM;
int open_pipe(int* ends) { return pipe(ends); }
void kill_at_close(int /*pipe*/, pid_t /*group*/) {}  // The child ends when it finds its channel closed.
#endif

constexpr std::string_view kMainScript =
#include <embedded/bridge_main.py.inc>
    ;

/// Above all the numbers that the child is given, so that giving one overwrites no other.
constexpr int kFirstFreeDescriptor = 10;

void check_call(bool succeeded) {
  if (!succeeded) detail::fail<IoError>("Python cannot be started: ", std::strerror(errno));
}

std::string default_python() {
  const char* const path = std::getenv("PATH");
  std::istringstream folders(path != nullptr ? path : "");
  for (std::string folder; std::getline(folders, folder, ':');) {
    for (const char* name : {"python", "python3"}) {
      const std::filesystem::path program = std::filesystem::path(folder) / name;
      if (access(program.c_str(), X_OK) == 0 && std::filesystem::is_regular_file(program)) return program;
    }
  }
  return "python";
}

std::atomic_ref<int64_t> progress_in(const std::shared_ptr<std::byte>& memory) {
  return std::atomic_ref(*reinterpret_cast<int64_t*>(memory.get()));
}

/// Gives the child `given` as its descriptors from 3 on, and our standard error as its output. Its own process group
/// keeps the terminal's Ctrl-C from it. Returns an error number.
int spawn_python(pid_t& id, std::string program, int script, const std::array<int, 4>& given) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, script, STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
  for (int i = 0; i < std::ssize(given); ++i) posix_spawn_file_actions_adddup2(&actions, given[i], 3 + i);

  // Outside the terminal's group, using the terminal could stop it.
  sigset_t blocked;
  sigemptyset(&blocked);
  sigaddset(&blocked, SIGTTOU);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigmask(&attributes, &blocked);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK);

  std::array<std::string, 3> words{"-u", "-", "tensordict-environment"};
  const std::array<char*, 5> arguments{program.data(), words[0].data(), words[1].data(), words[2].data(), nullptr};
  const int error = posix_spawnp(&id, program.c_str(), &actions, &attributes, arguments.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  return error;
}

}  // namespace

Descriptor::Descriptor(int opened) {
  check_call(opened >= 0);
  number_ = fcntl(opened, F_DUPFD_CLOEXEC, kFirstFreeDescriptor);
  close(opened);
  check_call(number_ >= 0);
}

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

SharedMemory::SharedMemory() : file_(open_memory()) {}

std::shared_ptr<std::byte> SharedMemory::map(std::size_t bytes) const {
  check_call(ftruncate(descriptor(), static_cast<off_t>(bytes)) == 0);
  void* const data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor(), 0);
  check_call(data != MAP_FAILED);
  return {static_cast<std::byte*>(data), [bytes](std::byte* mapped) { munmap(mapped, bytes); }};
}

PythonProcess::PythonProcess(const std::string& python, const SharedMemory& columns)
    : program_(python.empty() ? default_python() : python) {
  const SharedMemory script;
  std::memcpy(script.map(kMainScript.size()).get(), kMainScript.data(), kMainScript.size());
  const SharedMemory progress;
  progress_ = progress.map(sizeof(int64_t));
  progress_in(progress_) = -1;

  std::array<int, 2> ends{};
  check_call(socketpair(AF_UNIX, kChannelType, 0, ends.data()) == 0);
  channel_ = Descriptor(ends[0]);
  const Descriptor its_channel(ends[1]);
  check_call(open_pipe(ends.data()) == 0);
  const Descriptor its_lifeline(ends[0]);
  lifeline_ = Descriptor(ends[1]);

  const std::array given{its_channel.number(), its_lifeline.number(), progress.descriptor(), columns.descriptor()};
  if (const int error = spawn_python(id_, program_, script.descriptor(), given); error != 0) {
    detail::fail<ConfigError>(detail::quote(program_), " cannot be started: ", std::strerror(error),
                              ". Install Python 3.10 or later and `pip install gymnasium pettingzoo`, then put it on ",
                              "the PATH or name it in the field `python`");
  }
  kill_at_close(its_lifeline.number(), id_);
}

PythonProcess::~PythonProcess() {
  dismiss();
  const Clock::time_point deadline = Clock::now() + std::chrono::seconds(5);
  while (has_orders_ && !has_ended() && Clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  finish();
}

void PythonProcess::order(char letter) {
  has_orders_ = true;
  write({&letter, 1});
}

void PythonProcess::send(std::string_view message) {
  const int64_t length = std::ssize(message);
  write({reinterpret_cast<const char*>(&length), sizeof(length)});
  write(message);
}

void PythonProcess::dismiss() { shutdown(channel_.number(), SHUT_RDWR); }

bool PythonProcess::spin_until(Clock::time_point deadline) const {
  while (!is_readable(0)) {
    if (Clock::now() > deadline) return false;
  }
  return true;
}

std::string PythonProcess::receive(double timeout) {
  constexpr int64_t kLongest = int64_t{1} << 32;
  int64_t length = 0;
  read(reinterpret_cast<char*>(&length), sizeof(length), timeout);
  if (length < -kLongest || length > kLongest) fail(program_ + " gave a reply that makes no sense");
  std::string message(std::abs(length), '\0');
  read(message.data(), message.size(), timeout);
  if (length < 0) fail(message);
  return message;
}

void PythonProcess::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t sent = ::send(channel_.number(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) return;
    if (sent > 0) bytes.remove_prefix(sent);
  }
}

void PythonProcess::read(char* data, std::size_t size, double timeout) {
  // Time is counted in waits, so that a program that was suspended does not take that for a hang.
  constexpr int kWaitMilliseconds = 50;
  int64_t waits = 0;
  int64_t instance = -1;
  while (size > 0) {
    if (is_readable(kWaitMilliseconds)) {
      const ssize_t got = recv(channel_.number(), data, size, 0);
      if (got <= 0) break;
      data += got;
      size -= got;
    } else if (has_ended() && !is_readable(0)) {  // A process that it forked may hold the channel open.
      break;
    } else if (const int64_t now = instance_at_work(); std::exchange(instance, now) != now) {
      waits = 0;
    } else if (timeout > 0 && static_cast<double>(++waits * kWaitMilliseconds) >= 1000 * timeout) {
      finish();
      fail(c10::str("Python gave no answer in ", timeout, " s; if the environment is that slow, raise `timeout`"));
    }
  }
  if (size == 0) return;
  // The channel closes a moment before the process has a status.
  for (int i = 0; i < 1000 && !has_ended(); ++i) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  const int status = finish();
  fail(WIFSIGNALED(status)
           ? c10::str(program_, " died of signal ", WTERMSIG(status), " (", strsignal(WTERMSIG(status)), ")")
           : c10::str(program_, " ended with status ", WEXITSTATUS(status)));
}

bool PythonProcess::is_readable(int milliseconds) const {
  pollfd channel{channel_.number(), POLLIN, 0};
  return poll(&channel, 1, milliseconds) > 0;
}

bool PythonProcess::has_ended() const {
  siginfo_t ended{};
  return id_ == 0 || waitid(P_PID, id_, &ended, WEXITED | WNOHANG | WNOWAIT) != 0 || ended.si_pid != 0;
}

int PythonProcess::finish() {
  int status = 0;
  if (id_ == 0) return status;
  // Only while the child has not been waited for is its number certain to be its own.
  if (siginfo_t ended{}; waitid(P_PID, id_, &ended, WEXITED | WNOHANG | WNOWAIT) == 0) {
    kill(-id_, SIGKILL);
    kill(id_, SIGKILL);  // It may have left its group.
    while (waitpid(id_, &status, 0) < 0 && errno == EINTR) {
    }
  }
  id_ = 0;
  return status;
}

int64_t PythonProcess::instance_at_work() const { return progress_in(progress_); }

void PythonProcess::fail(const std::string& reason) const {
  const int64_t instance = instance_at_work();
  detail::fail<Error>(instance < 0 ? std::string() : c10::str("instance ", instance, ": "), reason);
}

}  // namespace tensordict::rl::internal
