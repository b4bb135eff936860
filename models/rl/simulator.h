#pragma once

#include <tensordict/models/rl/environment.h>

#include <functional>
#include <memory>

namespace tensordict::rl {

/// What a simulator shows and takes.
struct Spaces {
  int64_t observations = 0;  ///< How many numbers `obs` has.
  int64_t choices = 0;       ///< How many actions there are to choose from; or else the bounds of a vector:
  std::vector<float> low{};
  std::vector<float> high{};
  std::vector<int64_t> several{};  ///< Or else several choices, or named parts, as in ActionSpace.
  std::vector<ActionPart> parts{};
  bool masked = false;  ///< Whether `Simulator::legal` says which choices are allowed.

  bool operator==(const Spaces&) const = default;
};

struct Outcome {
  float reward = 0;
  bool terminated = false;  ///< The episode is over, and nothing more could be earned.
  bool truncated = false;   ///< It was cut short. `make_environment` adds the time limit itself.
};

/// One instance of a task, over plain floats. The same seed and actions must give the same episode, which is how a run
/// is resumed.
class Simulator {
 public:
  virtual ~Simulator() = default;

  virtual Spaces spaces() const = 0;
  /// Begins an episode, taking all of its randomness from `seed`, and writes every number of `obs`.
  virtual void reset(std::uint64_t seed, std::span<float> obs) = 0;
  /// `action` is a vector within the bounds, or one number: the index of a choice. Several choices and parts lie
  /// end to end, in the order of the spaces.
  virtual Outcome step(std::span<const float> action, std::span<float> obs) = 0;
  /// Clears the choices that are not allowed now; `allowed` comes all true. Called only if the spaces are `masked`.
  /// The masks of several choices and of discrete parts lie end to end too.
  virtual void legal(std::span<bool> /*allowed*/) const {}
  /// As `Environment::render`.
  virtual at::Tensor render() { return {}; }
};

struct EnvironmentOptions {
  int64_t count = 1;
  /// An episode is truncated after this many steps; 0 for never.
  int64_t max_steps = 1000;
  /// Says that the simulators share nothing, so that they may step on LibTorch's threads whenever that is quicker.
  bool parallel = false;
};

/// A batch of the simulators that `make` returns. It shows `obs`, and `legal` if they are masked. It clips a vector
/// to the bounds, and refuses a choice that does not exist or is not allowed. Its errors name the instance.
/// Throws ConfigError if so many do not fit in memory, which it tells from the first few.
std::shared_ptr<Environment> make_environment(const std::function<std::unique_ptr<Simulator>()>& make,
                                              const EnvironmentOptions& options = {});

}  // namespace tensordict::rl
