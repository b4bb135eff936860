#include <tensordict/models/train/metrics.h>

#include <nlohmann/json.hpp>

#include <sys/resource.h>

#include <algorithm>
#include <span>

namespace tensordict::detail {
namespace {

using Json = nlohmann::ordered_json;

double peak_rss_mb() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
#ifdef __APPLE__
  return static_cast<double>(usage.ru_maxrss) / (1 << 20);
#else
  return static_cast<double>(usage.ru_maxrss) / (1 << 10);
#endif
}

void add_evaluation(Json& object, const StepRecord& record) {
  if (record.val_loss) object["val_loss"] = *record.val_loss;
  if (record.accuracy) object["accuracy"] = *record.accuracy;
}

std::optional<double> number(const Json& object, const char* name) {
  const auto found = object.find(name);
  return found != object.end() && found->is_number() ? std::optional(found->get<double>()) : std::nullopt;
}

}  // namespace

std::string to_line(const StepRecord& record) {
  Json line{{"step", record.step},
            {"loss", record.loss},
            {"lr", record.lr},
            {"grad_norm", record.grad_norm},
            {"step_ms", record.step_ms}};
  add_evaluation(line, record);
  return line.dump() + '\n';
}

History parse_lines(std::string_view text, int64_t last) {
  History history;
  for (std::size_t end = text.find('\n'); end != std::string_view::npos; end = text.find('\n')) {
    const Json line = Json::parse(text.substr(0, end), nullptr, false);
    text.remove_prefix(end + 1);
    const std::optional<double> step = number(line, "step");
    if (!step || *step < 1 || *step > static_cast<double>(last)) break;
    history.push_back({static_cast<int64_t>(*step), number(line, "loss").value_or(0), number(line, "lr").value_or(0),
                       number(line, "grad_norm").value_or(0), number(line, "step_ms").value_or(0),
                       number(line, "val_loss"), number(line, "accuracy")});
  }
  return history;
}

double recent_loss(const History& history) {
  const auto recent = std::span(history).last(std::clamp<std::size_t>(history.size() / 10, 1, 50));
  double sum = 0;
  for (const StepRecord& record : recent) sum += record.loss;
  return sum / static_cast<double>(recent.size());
}

std::string summary_json(const History& history, int64_t batch_size, int64_t parameters) {
  std::vector<double> times;
  times.reserve(history.size());
  for (const StepRecord& record : history) times.push_back(record.step_ms);
  const auto middle = times.begin() + std::ssize(times) / 2;
  std::ranges::nth_element(times, middle);
  Json summary{{"steps", history.back().step},
               {"batch_size", batch_size},
               {"parameters", parameters},
               {"train_loss", recent_loss(history)},
               {"val_loss", nullptr}};
  add_evaluation(summary, history.back());
  summary["step_ms"] = *middle;
  summary["peak_rss_mb"] = peak_rss_mb();
  return summary.dump(2) + '\n';
}

}  // namespace tensordict::detail
