#include <tensordict/models/train/run/history.h>

#include <nlohmann/json.hpp>

#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <span>

namespace tensordict {
namespace detail {
namespace {

double peak_rss_mb() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
#ifdef __APPLE__
  return static_cast<double>(usage.ru_maxrss) / (1 << 20);
#else
  return static_cast<double>(usage.ru_maxrss) / (1 << 10);
#endif
}

std::string dump_leniently(const nlohmann::json& value, int indent) {
  return value.dump(indent, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace

void record(History& history, int64_t step, const Metrics& metrics) {
  for (const auto& [name, value] : metrics) {
    std::vector<CurvePoint>& curve = history[name];
    if (!curve.empty() && curve.back().step == step) curve.pop_back();
    curve.push_back({step, value});
  }
}

Metrics metrics_at(const History& history, int64_t step) {
  Metrics metrics;
  for (const auto& [name, curve] : history) {
    const auto found = std::ranges::lower_bound(curve, step, {}, &CurvePoint::step);
    if (found != curve.end() && found->step == step) metrics[name] = found->value;
  }
  return metrics;
}

int64_t step_of_best(const History& history, const std::string& name, bool maximize) {
  if (!history.contains(name)) return 0;
  CurvePoint best{0, 0};
  for (const CurvePoint& point : history.at(name)) {
    const bool better = best.step == 0 || (maximize ? point.value > best.value : point.value < best.value);
    if (better && std::isfinite(point.value)) best = point;
  }
  return best.step;
}

bool is_of_evaluations(const History& history, const std::string& name) {
  if (name.starts_with("val_")) return true;
  if (name.starts_with("train_") || history.contains("val_" + name)) return false;
  const std::vector<CurvePoint>& curve = history.at(name);
  const bool has_gaps = curve.back().step - curve.front().step >= std::ssize(curve);
  return has_gaps || (curve.size() == 1 && curve.front().step > 1);
}

double recent_mean(const std::vector<CurvePoint>& curve) {
  const auto recent = std::span(curve).last(std::clamp<std::size_t>(curve.size() / 10, 1, 50));
  double sum = 0;
  for (const CurvePoint& point : recent) sum += point.value;
  return sum / static_cast<double>(recent.size());
}

Metrics summarize(const History& history) {
  Metrics summary{{"peak_rss_mb", peak_rss_mb()}};
  if (history.contains("loss")) summary["train_loss"] = recent_mean(history.at("loss"));
  if (history.contains("step_ms")) {
    std::vector<CurvePoint> times = history.at("step_ms");
    const auto middle = times.begin() + std::ssize(times) / 2;
    std::ranges::nth_element(times, middle, {}, &CurvePoint::value);
    summary["step_ms"] = middle->value;
  }
  return summary;
}

std::string to_line(int64_t step, const Metrics& metrics) {
  // By hand, since building a JSON object would take as long as a small model's optimizer.
  std::string line = "{\"step\":" + std::to_string(step);
  for (const auto& [name, value] : metrics) {
    if (name == "step") continue;
    const bool is_plain = std::ranges::all_of(name, [](char one) { return one >= '#' && one <= 'z' && one != '\\'; });
    (is_plain ? line.append(",\"").append(name).append("\"") : line.append(",").append(dump_leniently(name, -1))) +=
        ':';
    std::array<char, 32> digits{};
    const std::string_view number(digits.data(),
                                  std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr);
    line += std::isfinite(value) ? number : "null";
    if (number.find_first_not_of("-0123456789") == std::string_view::npos) line += ".0";
  }
  return line + "}\n";
}

Metrics parse_metrics(std::string_view json) {
  const auto object = nlohmann::json::parse(json, nullptr, false);
  Metrics metrics;
  if (!object.is_object()) return metrics;
  for (const auto& item : object.items()) {
    if (item.value().is_number()) metrics[item.key()] = item.value().get<double>();
    if (item.value().is_null()) metrics[item.key()] = NAN;
  }
  return metrics;
}

ParsedLines parse_lines(std::string_view text, int64_t last) {
  ParsedLines parsed;
  for (std::size_t end = text.find('\n'); end != std::string_view::npos; end = text.find('\n', parsed.size)) {
    Metrics metrics = parse_metrics(text.substr(parsed.size, end - parsed.size));
    const auto step = metrics.extract("step");
    if (!step ||
        !(step.mapped() > static_cast<double>(parsed.last_step) && step.mapped() <= static_cast<double>(last))) {
      break;
    }
    parsed.last_step = static_cast<int64_t>(step.mapped());
    record(parsed.history, parsed.last_step, metrics);
    parsed.last_line = text.substr(parsed.size, end + 1 - parsed.size);
    parsed.size = end + 1;
  }
  return parsed;
}

}  // namespace detail

std::string to_json(const Metrics& metrics) {
  constexpr double kLargestExact = 9e15;
  auto object = nlohmann::json::object();
  for (const auto& [name, value] : metrics) {
    const bool whole = std::abs(value) < kLargestExact && value == std::trunc(value);
    object[name] = whole ? nlohmann::json(static_cast<int64_t>(value)) : nlohmann::json(value);
  }
  return detail::dump_leniently(object, 2) + '\n';
}

}  // namespace tensordict
