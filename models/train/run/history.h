#pragma once

// What a run has logged, and its two JSON files.

#include <tensordict/models/runs.h>

#include <string_view>

namespace tensordict::detail {

/// Adds to the latest step, or begins a later one.
void record(History& history, int64_t step, const Metrics& metrics);
Metrics metrics_at(const History& history, int64_t step);
/// The first step at which `name` was at its best; 0 if it has never been a number.
int64_t step_of_best(const History& history, const std::string& name, bool maximize);

/// Whether a curve comes from evaluations, and not from every step since it began.
bool is_of_evaluations(const History& history, const std::string& name);

/// The mean of the last values, which is steadier than one batch's. `curve` is not empty.
double recent_mean(const std::vector<CurvePoint>& curve);
/// `train_loss`, `step_ms` and `peak_rss_mb`, as far as they are known.
Metrics summarize(const History& history);

/// One line of metrics.jsonl, with its newline. What is not finite is null.
std::string to_line(int64_t step, const Metrics& metrics);

struct ParsedLines {
  History history;
  std::size_t size = 0;   // of the text that was read
  std::string last_line;  // of that
  int64_t last_step = 0;
};
/// The lines up to step `last`, or up to the first that is damaged.
ParsedLines parse_lines(std::string_view text, int64_t last);

/// The numbers of a JSON object, with NaN for null; none if it is damaged.
Metrics parse_metrics(std::string_view json);

}  // namespace tensordict::detail
