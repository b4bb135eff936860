#include <tensordict/models/mujoco.h>

#include "acting.h"
#include "support/errors.h"

namespace tensordict::mujoco_test {
namespace {

using testing::builtin_environment;
using testing::TempDir;

/// A torso on `joints` hinges, of which the first `motors` are driven.
std::string robot(int joints, int motors, const std::string& height) {
  std::string limbs;
  std::string drives;
  for (int i = 0; i < joints; ++i) limbs += c10::str(R"(<body><joint name="j)", i, R"("/><geom size="0.1"/></body>)");
  for (int i = 0; i < motors; ++i) drives += c10::str(R"(<motor ctrlrange="-1 1" joint="j)", i, R"("/>)");
  return c10::str(
      R"(<mujoco><worldbody><body><joint type="slide" axis="1 0 0"/><joint type="slide" axis="0 0 1" ref=")", height,
      R"("/><joint axis="0 1 0"/><geom size="0.1"/>)", limbs, "</body></worldbody><actuator>", drives,
      "</actuator></mujoco>");
}

}  // namespace

TEST_CASE("hopper refuses another robot") {
  if (!rl::has_mujoco()) SKIP("built without MuJoCo");
  const TempDir dir;
  const auto hopper = [&](const std::string& model) {
    return builtin_environment("{type: hopper, path: '" + dir.write("robot.xml", model).string() + "'}");
  };
  CHECK(hopper(robot(3, 3, "1.25"))->specs().at("obs").shape == std::vector<int64_t>{11});
  CHECK_ERROR(ConfigError, "another robot", hopper(robot(6, 6, "0")));     // as the half cheetah
  CHECK_ERROR(ConfigError, "another robot", hopper(robot(6, 6, "1.25")));  // as the walker
  CHECK_ERROR(ConfigError, "starts upright", hopper(robot(3, 3, "0")));
}

TEST_CASE("a MuJoCo model may use the plugins that come with MuJoCo") {
  if (!rl::has_mujoco()) SKIP("built without MuJoCo");
  struct Servo : rl::MujocoSimulator {
    explicit Servo(const std::filesystem::path& model) : MujocoSimulator({.path = model, .frame_skip = 2000}) {}
    rl::Outcome outcome(std::span<const float> /*action*/) override { return {}; }
  };
  const TempDir dir;
  Servo servo(dir.write("servo.xml", R"(<mujoco><extension><plugin plugin="mujoco.pid"><instance name="pid">
    <config key="kp" value="40"/><config key="kd" value="10"/></instance></plugin></extension>
    <worldbody><body><joint name="x" type="slide" axis="1 0 0"/><geom size="0.1" mass="1"/></body></worldbody>
    <actuator><plugin joint="x" plugin="mujoco.pid" instance="pid" ctrlrange="-1 1"/></actuator></mujoco>)"));
  std::array<float, 2> obs{};
  servo.reset(0, obs);
  servo.step(std::array{0.5F}, obs);
  CHECK(std::abs(obs[0] - 0.5) < 1e-3);
}

}  // namespace tensordict::mujoco_test
