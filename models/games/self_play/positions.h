#pragma once

#include <tensordict/models/dataset.h>
#include <tensordict/models/games.h>
#include <tensordict/models/rl/replay_buffer.h>
#include <tensordict/models/self_play.h>

namespace tensordict::detail {

/// The latest positions of self-play, each sampled under a random symmetry.
class PlayedPositions : public ProducedSource {
 public:
  /// `example` has the entries of the rows. `symmetries` are as a TurnBasedGame gives them.
  PlayedPositions(const TensorDict& example, int64_t capacity, const TensorDict& symmetries);

  bool is_empty() const { return buffer_.size() == 0; }
  void add(const TensorDict& rows) { buffer_.extend(rows); }

  Specs specs() const override { return specs_; }
  TensorDict sample(int64_t batch_size, at::Generator& generator) override;
  TensorDict state() const override { return buffer_.state(); }
  void load_state(const TensorDict& state) override { buffer_.load_state(state); }

 private:
  Specs specs_;
  rl::ReplayBuffer buffer_;
  std::vector<std::pair<Key, at::Tensor>> orders_;  // each int64 [symmetries, the entry's elements]
};

/// All but `game` and `opponent`.
Fields self_play_fields(SelfPlayOptions& o);

/// The positions, the algorithm that plays them, and the match that evaluates. Throws OptionError for a bad option.
std::shared_ptr<ProducedSource> self_play_data(std::shared_ptr<const TurnBasedGame> game, SelfPlayOptions options);

/// Throws OptionError for that field of `data` if the memory cannot hold `bytes` more.
void check_field_fits(const char* field, double bytes);

}  // namespace tensordict::detail
