#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tensordict::detail {

/// One line of metrics.jsonl.
struct StepRecord {
  int64_t step = 0;  // counts from 1
  double loss = 0;
  double lr = 0;
  double grad_norm = 0;
  double step_ms = 0;
  std::optional<double> val_loss{};
  std::optional<double> accuracy{};
};

using History = std::vector<StepRecord>;

/// With its newline.
std::string to_line(const StepRecord& record);
/// The lines up to step `last`, or up to the first that is damaged.
History parse_lines(std::string_view text, int64_t last);

/// The mean loss of the last steps, which is steadier than one batch's.
double recent_loss(const History& history);

/// The text of summary.json. `history` is not empty.
std::string summary_json(const History& history, int64_t batch_size, int64_t parameters);

/// The text of loss.svg. `history` is not empty.
std::string loss_svg(const History& history, std::string_view title);

}  // namespace tensordict::detail
