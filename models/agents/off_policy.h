#pragma once

#include <tensordict/models/agents/agent.h>
#include <tensordict/models/rl/replay_buffer.h>

namespace tensordict::detail {

/// An agent that takes turns at acting and at learning from replayed steps, against targets that lag.
class OffPolicyAgent : public Agent {
 protected:
  /// A batch from the buffer.
  struct Replayed {
    TensorDict now;  // the model's inputs, with `action`
    TensorDict next;
    std::span<const float> reward;
    std::span<const float> discount;  // of the value of `next`
    std::vector<float> share;         // of each row in the loss
    at::Tensor error;                 // for `update` to set: how far off each row's value was
  };

  OffPolicyAgent(ModulePtr model, const Environments& environments, bool samples, const rl::OffPolicyOptions& options,
                 const TrainOptions& train);

  /// The share of random actions after the warm-up, when that share of the run is `done`.
  virtual double epsilon(double /*done*/) const { return 0; }
  /// Learns from `batch`, and adds what is to be logged to `sums`.
  virtual void update(const TrainStep& step, const Replayed& batch, Metrics& sums) = 0;

  /// Has every target follow its network.
  virtual void move_targets(double share) = 0;

 private:
  Metrics learn(TrainStep& step) final;
  TensorDict memory() const final { return buffer_.state(); }
  void load_memory(const TensorDict& state) final { buffer_.load_state(state); }
  void mark_memory() final { buffer_.mark(); }
  void rewind_memory() final { buffer_.rewind(); }
  const Replayed& replay();

  rl::OffPolicyOptions options_;
  int64_t rounds_;
  int64_t batch_size_;
  rl::ReplayBuffer buffer_;
  std::optional<TensorDict> stored_;  // what the buffer takes of the collected steps
  std::optional<TensorDict> sample_;
  std::optional<Replayed> batch_;  // views of it
};

}  // namespace tensordict::detail
