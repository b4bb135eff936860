#pragma once

#include <tensordict/models/dataset.h>
#include <tensordict/models/games.h>
#include <tensordict/models/rl/replay_buffer.h>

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

}  // namespace tensordict::detail
