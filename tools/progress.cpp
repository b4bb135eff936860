#include <tensordict/tools/progress.h>

#include <spdlog/spdlog.h>

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <numeric>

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

Progress::Progress(const Trainer& trainer)
    : trainer_(&trainer),
      first_step_(trainer.steps_done()),
      on_terminal_(can_redraw() && spdlog::should_log(spdlog::level::info)) {}

void Progress::update(int64_t step, const Metrics& metrics) {
  // A mean of the last tenth of the steps is steadier than one batch's loss.
  if (metrics.contains("loss")) losses_.push_back(metrics.at("loss"));
  if (std::ssize(losses_) > std::clamp<int64_t>(step / 10, 1, 50)) losses_.pop_front();
  Metrics evaluation = trainer_->evaluation();
  std::erase_if(evaluation, [&](const auto& entry) { return !metrics.contains(entry.first); });
  if (evaluation.size() < trainer_->evaluation().size()) evaluation.clear();
  for (auto& [name, value] : evaluation) value = metrics.at(name);

  const Clock::time_point now = Clock::now();
  if (evaluation.empty() && now - shown_ < (on_terminal_ ? 100ms : 10s)) return;
  shown_ = now;
  const double rate = static_cast<double>(step - first_step_) / std::chrono::duration<double>(now - started_).count();
  std::string start = fmt::format("step {}/{}", step, trainer_->last_step());
  if (!losses_.empty()) {
    start +=
        fmt::format("  loss {:.4f}", std::reduce(losses_.begin(), losses_.end()) / static_cast<double>(losses_.size()));
  }
  if (metrics.contains("train_return")) start += fmt::format("  training return {:.4g}", metrics.at("train_return"));
  const std::string line = fmt::format("{}{}  {:.1f} steps/s  {} left", start,
                                       metrics.contains("lr") ? fmt::format("  lr {:.2e}", metrics.at("lr")) : "", rate,
                                       clock_time(static_cast<double>(trainer_->last_step() - step) / rate));
  if (!evaluation.empty()) {
    clear();
    spdlog::info("{}  {}", on_terminal_ ? start : line, describe_evaluation(evaluation));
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

std::string describe_evaluation(const Metrics& evaluation) {
  std::string text =
      evaluation.contains("val_loss") ? fmt::format(", validation loss {:.4f}", evaluation.at("val_loss")) : "";
  for (const auto& [name, value] : evaluation) {
    if (name == "val_loss") continue;
    const bool is_share = name == "accuracy" || name == "balanced_accuracy" || name == "node_accuracy" ||
                          name == "majority" || name.starts_with("recall_");
    text += is_share ? fmt::format(", {} {:.1f}%", name, 100 * value) : fmt::format(", {} {:.4g}", name, value);
  }
  return text.erase(0, 2);
}

void log_warning(const std::string& message) {
  Progress::clear();
  spdlog::warn(message);
}

}  // namespace tensordict::detail
