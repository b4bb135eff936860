#pragma once

#include <tensordict/models/self_play.h>

namespace tensordict::detail {

/// The positions, the algorithm that plays them, and the match that evaluates. Throws OptionError for a bad option.
Dataset self_play_data(std::shared_ptr<const TurnBasedGame> game, SelfPlayOptions options, Warn warn);

/// Release 1's way, for a section that has only its fields: k in a row, in rounds of whole games.
std::shared_ptr<Dataset> make_rounds_data(const DataConfig& config);

/// The data type `self_play`, which is one of those two.
std::shared_ptr<Dataset> make_self_play_data(const DataConfig& config);

}  // namespace tensordict::detail
