#pragma once

#include <tensordict/models/games.h>

namespace tensordict::detail {

inline SearchOptions without_noise(SearchOptions options) {
  options.noise = options.gumbel_scale = 0;
  return options;
}

/// The game's `unit`, or else the size of the greatest return in some seeded games of random moves. Without it, a
/// search that has met no reward would take the faint values of an untrained network for great ones.
double unit_of(const TurnBasedGame& game);

/// The bytes of one row of a batch.
double bytes_of_row(const TensorDict& rows);

/// About how many bytes a search takes if each simulation adds a node.
double bytes_of_search(const TurnBasedGame& game, const TensorDict& sample, int64_t roots, int64_t simulations);

}  // namespace tensordict::detail
