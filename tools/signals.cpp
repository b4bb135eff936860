#include <tensordict/tools/signals.h>

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <string_view>

namespace tensordict::detail {
namespace {

std::atomic<bool> interrupted = false;
std::atomic<bool> counting_down = false;
std::atomic<unsigned> grace_seconds = 0;

void note_signal(int number) {
  interrupted = true;
  if (number == SIGINT) std::signal(SIGINT, SIG_DFL);
  if (number == SIGTERM && !counting_down.exchange(true)) alarm(grace_seconds);
}

void give_up(int /*number*/) {
  constexpr std::string_view kMessage =
      "error: the step did not end after SIGTERM; --resume continues from the last checkpoint\n";
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, kMessage.data(), kMessage.size());
  _exit(1);
}

}  // namespace

Interruptions::Interruptions() {
  interrupted = counting_down = false;
  set_grace();
  handle(SIGINT, note_signal);
  handle(SIGTERM, note_signal);
  handle(SIGALRM, give_up);
  handle(SIGPIPE, SIG_IGN);
  handle(SIGHUP, note_signal);
  if (before_.back().second == SIG_IGN) std::signal(SIGHUP, SIG_IGN);  // under nohup
}

Interruptions::~Interruptions() {
  if (counting_down) alarm(0);
  for (const auto& [number, handler] : before_) std::signal(number, handler);
}

void Interruptions::handle(int number, void (*handler)(int)) {
  before_.emplace_back(number, std::signal(number, handler));
}

void Interruptions::set_grace() {
  constexpr double kLeastSeconds = 10;
  grace_seconds = is_limited_ ? static_cast<unsigned>(kLeastSeconds + 3 * longest_seconds_ + saving_seconds_) : 0;
}

void Interruptions::wait_without_limit() {
  is_limited_ = false;
  set_grace();
}

bool Interruptions::should_stop() {
  const auto now = std::chrono::steady_clock::now();
  longest_seconds_ = std::max(longest_seconds_, std::chrono::duration<double>(now - last_call_).count());
  last_call_ = now;
  set_grace();
  return interrupted;
}

void Interruptions::allow_for_saving(double parameters) {
  constexpr double kParametersPerSecond = 2e6;  // with their moments, 24 MB
  saving_seconds_ = parameters / kParametersPerSecond;
  set_grace();
}

}  // namespace tensordict::detail
