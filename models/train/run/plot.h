#pragma once

// Draws curves as SVG: the loss at the top, and a smaller panel for each other metric.

#include <tensordict/models/runs.h>

namespace tensordict::detail {

std::string run_svg(const History& history, std::string_view title);
/// One colour for each run.
std::string comparison_svg(const std::vector<RunRecord>& runs);

}  // namespace tensordict::detail
