// A one-legged robot that earns its forward speed while it stays upright, with the rules of Gymnasium's Hopper-v5.

#include <tensordict/core/support/message.h>
#include <tensordict/models/mujoco.h>
#include <tensordict/models/rl/tasks.h>

#include <algorithm>
#include <cmath>

namespace tensordict::rl::internal {
namespace {

/// The first three positions are the torso's distance, height and pitch.
class Hopper final : public MujocoSimulator {
 public:
  explicit Hopper(const std::filesystem::path& model)
      : MujocoSimulator({.path = model, .frame_skip = 4, .reset_noise = 5e-3}) {
    const auto refuse = [&](const auto&... parts) {
      detail::fail<ConfigError>(model.string(), " is another robot: a hopper ", parts...,
                                ". For a robot of your own, derive from MujocoSimulator");
    };
    const std::size_t controls = MujocoSimulator::spaces().low.size();
    if (positions().size() != 6 || velocities().size() != 6 || controls != 3) {
      refuse("has 6 joints and 3 motors, and this model has ", velocities().size(), " and ", controls);
    }
    if (!is_upright())
      refuse("starts upright, and this model's height is ", positions()[1], " and its pitch ", positions()[2]);
  }

  Spaces spaces() const override {
    Spaces spaces = MujocoSimulator::spaces();
    --spaces.observations;  // It does not see how far it has come.
    return spaces;
  }

 private:
  bool is_upright() const { return positions()[1] > 0.7 && std::abs(positions()[2]) < 0.2; }

  void observe(std::span<float> obs) const override {
    auto next = obs.begin();
    for (const double position : positions().subspan(1)) *next++ = static_cast<float>(position);
    for (const double velocity : velocities()) *next++ = static_cast<float>(std::clamp(velocity, -10.0, 10.0));
  }

  Outcome outcome(std::span<const float> action) override {
    const auto is_tame = [](double x) { return std::abs(x) < 100; };
    const bool healthy = is_upright() && std::ranges::all_of(positions().subspan(2), is_tame) &&
                         std::ranges::all_of(velocities(), is_tame);
    double reward = (positions()[0] - previous_positions()[0]) / seconds_per_step() + (healthy ? 1 : 0);
    for (const double control : action) reward -= 1e-3 * control * control;
    return {.reward = static_cast<float>(reward), .terminated = !healthy};
  }
};

}  // namespace

std::unique_ptr<Simulator> make_hopper(const std::filesystem::path& model) { return std::make_unique<Hopper>(model); }

}  // namespace tensordict::rl::internal
