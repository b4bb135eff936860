#pragma once

// Draws curves as SVG: the loss at the top, and a smaller panel for each other metric.

#include <tensordict/models/train/run/seeds.h>

namespace tensordict::detail {

std::string run_svg(const History& history, std::string_view title);
/// One colour for each group: its mean, in the band of the intervals.
std::string comparison_svg(const std::vector<SeedGroup>& groups);

}  // namespace tensordict::detail
