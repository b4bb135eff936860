#pragma once

#include <tensordict/models/config/source.h>

#include <cstdint>
#include <span>
#include <vector>

namespace tensordict::rl {

/// What an action is: one of `choices` (int64), or else a float vector from `low` to `high`.
struct ActionSpace {
  int64_t choices = 0;
  std::vector<float> low{};
  std::vector<float> high{};

  bool is_discrete() const { return choices > 0; }
  /// The entry `action`, without the batch.
  Spec spec() const;
};

/// The order to begin an episode in one instance.
struct Start {
  int64_t instance = 0;
  std::uint64_t seed = 0;
};

/// A batch of instances that step together, on any device. Most programs write a `Simulator` instead.
/// What `reset` and `step` return has batch size [count], and need only stay valid until the next call of either.
class Environment {
 public:
  virtual ~Environment() = default;

  /// How many instances there are.
  int64_t count() const { return count_; }
  /// What an instance shows: `obs` or any other keys. A bool `legal`, [choices], says which actions are allowed.
  const Specs& specs() const { return specs_; }
  const ActionSpace& actions() const { return actions_; }

  /// Begins an episode in each instance that `starts` lists, and leaves the others alone.
  /// Returns the observations of all instances; only the rows of those listed are read.
  virtual TensorDict reset(std::span<const Start> starts) = 0;
  /// Takes `action` from `td`, which is on the CPU. Returns the new observations, with `reward` (float32), and
  /// `terminated` and `truncated` (bool). An instance whose episode has ended shows its last observation, and is reset
  /// by the caller.
  virtual TensorDict step(const TensorDict& td) = 0;

  /// What going on from here needs, with batch size [].
  virtual TensorDict state() const { return TensorDict({}, {}); }
  /// Returns whether the instances are as they were then. If not, a resumed run begins new episodes.
  virtual bool load_state(const TensorDict& /*state*/) { return false; }

 protected:
  /// Throws ConfigError unless there is an instance, an observation, and either choices or finite bounds in order.
  Environment(int64_t count, Specs specs, ActionSpace actions);

 private:
  int64_t count_;
  Specs specs_;
  ActionSpace actions_;
};

}  // namespace tensordict::rl
