#include <tensordict/models/train/progress.h>

#include <spdlog/spdlog.h>

#include <unistd.h>

#include <cstdio>
#include <cstdlib>

namespace tensordict::detail {
namespace {

using namespace std::chrono_literals;

bool can_redraw() {
  const char* terminal = std::getenv("TERM");
  return isatty(STDERR_FILENO) != 0 && (terminal == nullptr || std::string_view(terminal) != "dumb");
}

std::string clock_time(double seconds) {
  const auto whole = static_cast<int64_t>(seconds);
  if (whole < 3600) return fmt::format("{}:{:02}", whole / 60, whole % 60);
  return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

}  // namespace

Progress::Progress(int64_t first_step, int64_t steps)
    : first_step_(first_step), steps_(steps), on_terminal_(can_redraw() && spdlog::should_log(spdlog::level::info)) {}

void Progress::update(const History& history) {
  const StepRecord& last = history.back();
  const Clock::time_point now = Clock::now();
  const std::string evaluation = describe_evaluation(last);
  if (evaluation.empty() && now - shown_ < (on_terminal_ ? 100ms : 10s)) return;
  shown_ = now;
  const double rate =
      static_cast<double>(last.step - first_step_) / std::chrono::duration<double>(now - started_).count();
  const std::string start = fmt::format("step {}/{}  loss {:.4f}", last.step, steps_, recent_loss(history));
  const std::string line = fmt::format("{}  lr {:.2e}  {:.1f} steps/s  {} left", start, last.lr, rate,
                                       clock_time(static_cast<double>(steps_ - last.step) / rate));
  if (!evaluation.empty()) {
    clear();
    spdlog::info("{}  {}", on_terminal_ ? start : line, evaluation);
  } else if (on_terminal_) {
    std::fputs(("\r" + line + "\033[K").c_str(), stderr);
    drawn_ = true;
  } else {
    spdlog::info(line);
  }
}

void Progress::clear() {
  if (std::exchange(drawn_, false)) std::fputs("\r\033[K", stderr);
}

std::string describe_evaluation(const StepRecord& record) {
  std::string text = record.val_loss ? fmt::format("validation loss {:.4f}", *record.val_loss) : "";
  if (record.accuracy) text += fmt::format("{}accuracy {:.1f}%", text.empty() ? "" : ", ", 100 * *record.accuracy);
  return text;
}

}  // namespace tensordict::detail
