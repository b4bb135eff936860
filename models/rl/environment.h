#pragma once

#include <tensordict/models/config/source.h>

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace tensordict::rl {

struct ActionLeaf;

template <class Space>
struct NamedSpace {
  std::string name;
  Space space;

  bool operator==(const NamedSpace&) const = default;
};

/// What an action is. Exactly one of `choices`, the bounds, `several` and `parts` is given.
struct ActionSpace {
  /// One choice, an int64 from 0. Its mask `legal` is [choices].
  int64_t choices = 0;
  /// A float vector from `low` to `high`.
  std::vector<float> low{};
  std::vector<float> high{};
  /// Several choices at once, an int64 vector: how many each has. A switch has two. `legal` has their masks end to end.
  std::vector<int64_t> several{};
  /// Named actions of any sort, nested under `action`. Their masks are nested under `legal` in the same way.
  std::vector<NamedSpace<ActionSpace>> parts{};

  /// Whether it is all choices, with no float vector in any part.
  bool is_discrete() const;
  /// The tensors that an action consists of, depth first. Without parts there is one, at `action`.
  std::vector<ActionLeaf> leaves() const;
  /// The entries of an action, without the batch.
  Specs specs() const;
  /// The masks that an environment may show: one for each discrete leaf, and each may be left out.
  Specs masks() const;

  // For a space without parts:

  /// The entry `action`, without the batch. Throws TypeError if there are parts.
  Spec spec() const;
  /// How many choices each int64 of the action has. Empty for a float vector.
  std::vector<int64_t> sizes() const { return choices > 0 ? std::vector{choices} : several; }
  /// How many logits describe it, or how many elements a float vector has.
  int64_t width() const;

  bool operator==(const ActionSpace& other) const;
};

using ActionPart = NamedSpace<ActionSpace>;

struct ActionLeaf {
  Key key;            ///< `action`, or a key below it.
  ActionSpace space;  ///< Without parts.

  /// The same path below another root: `under("legal")` is the key of its mask.
  Key under(Key root) const;
};

/// The order to begin an episode in one instance.
struct Start {
  int64_t instance = 0;
  std::uint64_t seed = 0;
};

/// A batch of instances that step together, on any device. Most programs write a `Simulator` instead.
/// What `reset` and `step` return has batch size [count], and need only stay valid until the next call of either.
///
/// With several agents, that and the actions have batch size [count, agents], and `specs` and `actions` are one
/// agent's. A bool `active` then says which agents are to act next, and the others' actions are ignored. The step in
/// which an agent leaves has its last observation, its reward and its ending. An episode is over when none is active.
class Environment {
 public:
  virtual ~Environment() = default;

  /// How many instances there are.
  int64_t count() const { return count_; }
  /// How many agents an instance has, or 0 if they are no dimension of the batch.
  int64_t agents() const { return agents_; }
  /// What an instance shows: `obs` or any other keys. `legal` says which choices are allowed, as in ActionSpace.
  const Specs& specs() const { return specs_; }
  const ActionSpace& actions() const { return actions_; }

  /// Begins an episode in each instance that `starts` lists, and leaves the others alone.
  /// Returns the observations of all instances; only the rows of those listed are read.
  virtual TensorDict reset(std::span<const Start> starts) = 0;
  /// Takes `action` from `td`, which is on the CPU. Returns the new observations, with `reward` (float32), and
  /// `terminated` and `truncated` (bool). An instance whose episode has ended shows its last observation, and is reset
  /// by the caller.
  virtual TensorDict step(const TensorDict& td) = 0;

  /// A picture of an instance as it is now: uint8, [height, width, 3]. Undefined if the environment cannot draw.
  virtual at::Tensor render(int64_t /*instance*/) { return {}; }
  /// At how many pictures a second, one for each step, they are to be shown.
  virtual double pictures_per_second() const { return 30; }

  /// What going on from here needs, with batch size [].
  virtual TensorDict state() const { return TensorDict({}, {}); }
  /// Returns whether the instances are as they were then. If not, a resumed run begins new episodes.
  virtual bool load_state(const TensorDict& /*state*/) { return false; }

 protected:
  /// Throws ConfigError unless there is an instance, an observation, and actions that fit their masks.
  Environment(int64_t count, Specs specs, ActionSpace actions, int64_t agents = 0);

 private:
  int64_t count_;
  int64_t agents_;
  Specs specs_;
  ActionSpace actions_;
};

}  // namespace tensordict::rl
