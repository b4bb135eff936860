#pragma once

#include <tensordict/models/self_play.h>

namespace tensordict::detail {

/// All but `game` and `opponent`.
Fields self_play_fields(SelfPlayOptions& o);

/// The positions, the algorithm that plays them, and the match that evaluates. Throws OptionError for a bad option.
std::shared_ptr<ProducedSource> self_play_data(std::shared_ptr<const TurnBasedGame> game, SelfPlayOptions options);

/// Throws OptionError for that field of `data` if the memory cannot hold `bytes` more.
void check_field_fits(const char* field, double bytes);

}  // namespace tensordict::detail
