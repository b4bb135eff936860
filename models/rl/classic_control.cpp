// Two classic tasks, with the constants and the endings of Gymnasium's CartPole-v1 and Pendulum-v1.

#include <tensordict/models/rl/random.h>
#include <tensordict/models/rl/tasks.h>

#include <algorithm>
#include <cmath>
#include <numbers>

namespace tensordict::rl::internal {
namespace {

using std::numbers::pi;

/// A pole on a cart that is pushed left or right (Barto, Sutton and Anderson, 1983), without friction.
class CartPole final : public Simulator {
 public:
  Spaces spaces() const override { return {.observations = 4, .choices = 2}; }

  void reset(std::uint64_t seed, std::span<float> obs) override {
    Random random(seed);
    for (double* part : {&x_, &speed_, &angle_, &spin_}) *part = random.uniform(-0.05, 0.05);
    show(obs);
  }

  Outcome step(std::span<const float> action, std::span<float> obs) override {
    constexpr double kGravity = 9.8;
    constexpr double kPoleMass = 0.1;
    constexpr double kMass = kPoleMass + 1;
    constexpr double kHalfLength = 0.5;
    constexpr double kMoment = kPoleMass * kHalfLength;
    constexpr double kSeconds = 0.02;
    const double force = action[0] == 1 ? 10 : -10;
    const double cos = std::cos(angle_);
    const double sin = std::sin(angle_);
    const double push = (force + kMoment * (spin_ * spin_) * sin) / kMass;
    const double turning = (kGravity * sin - cos * push) / (kHalfLength * (4.0 / 3 - kPoleMass * (cos * cos) / kMass));
    x_ += kSeconds * speed_;
    speed_ += kSeconds * (push - kMoment * turning * cos / kMass);
    angle_ += kSeconds * spin_;
    spin_ += kSeconds * turning;
    show(obs);
    return {.reward = 1, .terminated = std::abs(x_) > 2.4 || std::abs(angle_) > 12 * pi / 180};
  }

 private:
  void show(std::span<float> obs) const {
    std::ranges::transform(std::array{x_, speed_, angle_, spin_}, obs.begin(),
                           [](double part) { return static_cast<float>(part); });
  }

  double x_ = 0;
  double speed_ = 0;
  double angle_ = 0;
  double spin_ = 0;
};

/// A rod of 1 kg and 1 m under a gravity of 10, which a weak motor must swing up. The angle is 0 at the top.
class Pendulum final : public Simulator {
 public:
  Spaces spaces() const override { return {.observations = 3, .low = {-2}, .high = {2}}; }

  void reset(std::uint64_t seed, std::span<float> obs) override {
    Random random(seed);
    angle_ = random.uniform(-pi, pi);
    spin_ = random.uniform(-1, 1);
    show(obs);
  }

  Outcome step(std::span<const float> action, std::span<float> obs) override {
    constexpr double kSeconds = 0.05;
    const float torque = action[0];
    const double from_top = angle_ - 2 * pi * std::floor(angle_ / (2 * pi) + 0.5);
    const double cost = from_top * from_top + 0.1 * spin_ * spin_ + 0.001 * torque * torque;
    spin_ = std::clamp(spin_ + (15 * sin_ + 3 * torque) * kSeconds, -8.0, 8.0);
    angle_ += spin_ * kSeconds;
    show(obs);
    return {.reward = static_cast<float>(-cost)};
  }

 private:
  void show(std::span<float> obs) {
    sin_ = std::sin(angle_);
    obs[0] = static_cast<float>(std::cos(angle_));
    obs[1] = static_cast<float>(sin_);
    obs[2] = static_cast<float>(spin_);
  }

  double angle_ = 0;
  double sin_ = 0;
  double spin_ = 0;
};

}  // namespace

std::unique_ptr<Simulator> make_cart_pole() { return std::make_unique<CartPole>(); }
std::unique_ptr<Simulator> make_pendulum() { return std::make_unique<Pendulum>(); }

}  // namespace tensordict::rl::internal
