#pragma once

#include <tensordict/models/rl/random.h>
#include <tensordict/models/rl/simulator.h>

#include <filesystem>
#include <string>

namespace tensordict::rl {

/// Whether the library was built with MuJoCo.
bool has_mujoco();

struct MujocoOptions {
  /// The model, in MJCF.
  std::filesystem::path path;
  /// How many steps of the physics one action lasts.
  int64_t frame_skip = 1;
  /// At a reset, each position and velocity moves from the model's by up to this much, uniformly.
  double reset_noise = 0;
};

/// A simulator whose physics is MuJoCo's, and whose actions are the model's controls, within their ranges.
/// A subclass gives the reward and the ending. A step that makes the simulation unstable throws.
/// Unless the program has handlers of its own, MuJoCo's errors become exceptions, and its warnings LibTorch's.
class MujocoSimulator : public Simulator {
 public:
  ~MujocoSimulator() override;

  /// By default, `obs` is the positions and then the velocities. Override this together with `observe`.
  Spaces spaces() const override;
  void reset(std::uint64_t seed, std::span<float> obs) final;
  Outcome step(std::span<const float> action, std::span<float> obs) final;

 protected:
  /// Throws IoError if the model cannot be loaded, and ConfigError if a control has no range or MuJoCo is missing.
  explicit MujocoSimulator(const MujocoOptions& options);

  /// Judges the step that has just been simulated.
  virtual Outcome outcome(std::span<const float> action) = 0;
  virtual void observe(std::span<float> obs) const;
  /// Called at a reset, after the noise. It may change the state, and must set whatever else an episode depends on.
  virtual void begin(std::span<double> /*positions*/, std::span<double> /*velocities*/, Random& /*random*/) {}

  /// MuJoCo's `qpos` and `qvel`, and `qpos` as it was before the last action.
  std::span<const double> positions() const;
  std::span<const double> velocities() const;
  std::span<const double> previous_positions() const;
  /// The readings of one of the model's sensors, which can measure any body, site or contact. Throws KeyError.
  std::span<const double> sensor(const std::string& name) const;
  /// How long an action lasts.
  double seconds_per_step() const;

 private:
  struct Physics;
  std::unique_ptr<Physics> physics_;
};

}  // namespace tensordict::rl
