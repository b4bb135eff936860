#pragma once

#include <tensordict/models/self_play.h>

namespace tensordict::detail {

using Score = std::function<std::optional<double>(TensorDictModule& model, at::Device device)>;

/// The positions, the algorithm that plays them, and the match that evaluates. Throws OptionError for a bad option.
std::shared_ptr<ProducedSource> self_play_data(std::shared_ptr<const TurnBasedGame> game, SelfPlayOptions options,
                                               Score accuracy = {});

/// Throws OptionError for that field of `data` if the memory cannot hold `bytes` more.
void check_field_fits(const char* field, double bytes);

/// The share of all games against perfect play that end as well as they can, or nothing if the game has too many
/// positions. It is solved at the first call.
Score against_perfect_play(const KInARow& game, int64_t simulations, const SearchOptions& search);

/// The data type `self_play`.
std::shared_ptr<DataSource> make_self_play_data(const DataConfig& config);

}  // namespace tensordict::detail
