#include <tensordict/core/ops.h>
#include <tensordict/models/mujoco.h>

#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>

#include <mutex>
#include <set>
#include <thread>

#include "acting.h"
#include "support/errors.h"

namespace tensordict::environments_test {
namespace {

using testing::always;
using testing::builtin_environment;

/// A random walk that calls `on_step`, and adds what that returns.
struct Walk : rl::Simulator {
  Walk(rl::Spaces shape, std::function<float()> on_step) : shape(std::move(shape)), on_step(std::move(on_step)) {}

  rl::Spaces spaces() const override { return shape; }
  void reset(std::uint64_t seed, std::span<float> obs) override {
    random = rl::Random(seed);
    obs[0] = place = 0;
  }
  rl::Outcome step(std::span<const float> action, std::span<float> obs) override {
    obs[0] = place += action[0] + static_cast<float>(random.normal()) + on_step();
    return {.reward = place, .terminated = std::abs(place) > 3};
  }

  rl::Spaces shape;
  std::function<float()> on_step;
  rl::Random random{0};
  float place = 0;
};

std::shared_ptr<rl::Environment> walks(const std::function<float()>& on_step, const rl::EnvironmentOptions& options,
                                       const rl::Spaces& spaces = {.observations = 1, .low = {-1}, .high = {1}}) {
  return rl::make_environment([&] { return std::make_unique<Walk>(spaces, on_step); }, options);
}

/// A block of 2 kg that slides along x, falls along z from 1.25 m, and turns. A motor pushes it along x.
std::string block_model(const std::string& gear = "4", const std::string& range = R"(ctrlrange="-1 1")") {
  return R"(<mujoco><option timestep="0.01" integrator="RK4" gravity="0 0 -10"/><worldbody><body pos="0 0 1.25">
    <joint name="x" type="slide" axis="1 0 0"/><joint type="slide" axis="0 0 1" ref="1.25"/><joint axis="0 1 0"/>
    <geom size="0.1" mass="2"/></body></worldbody><sensor><jointvel name="speed" joint="x"/></sensor>
    <actuator><motor joint="x" gear=")" +
         gear + "\" " + range + "/></actuator></mujoco>";
}

class Slider : public rl::MujocoSimulator {
 public:
  explicit Slider(const std::filesystem::path& model) : MujocoSimulator({.path = model, .frame_skip = 10}) {}
  using MujocoSimulator::sensor;

 private:
  void begin(std::span<double> /*positions*/, std::span<double> velocities, rl::Random& /*random*/) override {
    velocities[0] = 1;
  }
  rl::Outcome outcome(std::span<const float> /*action*/) override {
    return {.reward = static_cast<float>(positions()[0] - previous_positions()[0])};
  }
};

}  // namespace

TEST_CASE("Random gives the numbers of NumPy's default_rng") {
  rl::Random small(0);
  CHECK(small.uniform() == 0.6369616873214543);
  CHECK(small.uniform() == 0.2697867137638703);
  CHECK(rl::Random((std::uint64_t{1} << 40U) + 7).uniform() == 0.829812891829413);
}

// The figures are those of Gymnasium 1.4.0, from seed 3.
TEST_CASE("cart_pole and pendulum play an episode as Gymnasium does") {
  const auto play = [](const std::string& yaml, const at::Tensor& action) {
    return rl::evaluate(*builtin_environment(yaml), always(action), {.episodes = 1, .seed = 3})[0];
  };
  const rl::Episode pushed = play("{type: cart_pole}", at::scalar_tensor(1, at::kLong));
  CHECK(pushed.length == 10);
  CHECK(pushed.total_reward == 10);
  const rl::Episode swung = play("{type: pendulum}", at::tensor({1.5F}));
  CHECK(swung.length == 200);
  CHECK(std::abs(swung.total_reward + 1622.333173) < 1e-4);
}

TEST_CASE("slow simulators step on several threads, with the same results") {
  const int threads = at::get_num_threads();
  const auto restore = c10::make_scope_exit([&] { at::set_num_threads(threads); });
  at::set_num_threads(2);
  std::mutex mutex;
  std::set<std::thread::id> seen;
  const auto slowly = [&] {
    std::this_thread::sleep_for(std::chrono::microseconds(30));
    const std::scoped_lock lock(mutex);
    seen.insert(std::this_thread::get_id());
    return 0.F;
  };
  const auto collect = [&](bool parallel) {
    return rl::Collector(walks(slowly, {.count = 5, .parallel = parallel}), always(at::tensor({0.5F}))).collect(20);
  };
  const TensorDict alone = collect(false);
  CHECK(seen.size() == 1);
  CHECK(equal(collect(true), alone));
  CHECK(seen.size() == 2);
}

TEST_CASE("a simulator that does not repeat itself is resumed with new episodes") {
  float drift = 0;
  rl::Collector collector(walks([&] { return drift += 1e-3F; }, {}), always(at::tensor({0.F})));
  REQUIRE_FALSE(collector.collect(1).get({"next", "done"}).item<bool>());
  collector.load_state(collector.state());
  CHECK(collector.collect(1).get("is_init").item<bool>());
}

TEST_CASE("spaces and options that make no environment are refused") {
  const auto none = [] { return 0.F; };
  CHECK_ERROR(ConfigError, "count must be from 1", walks(none, {.count = 0}));
  CHECK_ERROR(ConfigError, "at least 1 observation", walks(none, {}, {.choices = 2}));
  CHECK_ERROR(ConfigError, "either a positive number of choices", walks(none, {}, {.observations = 1}));
  CHECK_ERROR(ConfigError, "finite", walks(none, {}, {.observations = 1, .low = {0}, .high = {INFINITY}}));
  CHECK_ERROR(ConfigError, "low has 1 numbers, and high 0", walks(none, {}, {.observations = 1, .low = {0}}));
  CHECK_ERROR(Error, "reset it first", walks(none, {})->step(TensorDict({{"action", at::zeros({1, 1})}}, {1})));
}

TEST_CASE("a MuJoCo simulator follows Newton's laws") {
  const testing::TempDir folder;
  const std::filesystem::path model = folder.write("block.xml", block_model());
  if (!rl::has_mujoco()) {
    CHECK_ERROR(ConfigError, "libmujoco", Slider(model));
    return;
  }
  Slider slider(model);
  std::array<float, 6> obs{};
  CHECK(slider.spaces().observations == 6);
  CHECK(slider.spaces().high == std::vector{1.F});
  slider.reset(0, obs);
  CHECK(slider.sensor("speed")[0] == 1);
  // 2 N on 2 kg for 0.1 s, from 1 m/s.
  CHECK(std::abs(slider.step(std::array{0.5F}, obs).reward - 0.105) < 1e-6);
  CHECK(at::tensor(at::ArrayRef<float>(obs)).allclose(at::tensor({0.105F, 1.2F, 0.F, 1.1F, -1.F, 0.F})));

  CHECK_ERROR(KeyError, "no sensor \"height\"", slider.sensor("height"));
  CHECK_ERROR(IoError, "no such model file", Slider(folder / "none.xml"));
  CHECK_ERROR(IoError, "cannot load", Slider(folder.write("bad.xml", "<mujoco><nonsense/></mujoco>")));
  CHECK_ERROR(ConfigError, "needs a ctrlrange", Slider(folder.write("free.xml", block_model("4", ""))));
  Slider wild(folder.write("wild.xml", block_model("1e15")));
  wild.reset(0, obs);
  CHECK_ERROR(Error, "unstable", wild.step(std::array{1.F}, obs));
}

TEST_CASE("hopper earns its speed until it falls, and resumes exactly") {
  if (!rl::has_mujoco()) SKIP("built without MuJoCo");
  const testing::TempDir folder;
  // Three weightless wheels and two idle motors make the block a hopper.
  std::string model = block_model();
  for (int wheel = 0; wheel < 3; ++wheel) {
    model.insert(model.find("</body>"),
                 R"(<body><joint armature="1"/><geom size="0.1" mass="1e-6" contype="0" conaffinity="0"/></body>)");
    if (wheel > 0) model.insert(model.find("</actuator>"), R"(<motor joint="x" gear="0" ctrlrange="-1 1"/>)");
  }
  const std::string yaml = "{type: hopper, count: 2, path: '" + folder.write("block.xml", model).string() + "'}";
  rl::Collector collector(builtin_environment(yaml), always(at::tensor({1.F, 0.F, 0.F})));
  const TensorDict steps = collector.collect(12);
  // It has fallen the 0.55 m after 0.33 s, in the ninth step of 0.04 s, in which it is 2 * 0.34 m/s fast.
  CHECK(steps.get({"next", "terminated"}).equal(at::arange(12).eq(8).expand({2, 12})));
  const at::Tensor expected = (at::arange(9.F) + 0.5) * 0.08 + at::arange(9).lt(8) - 1e-3;
  CHECK(steps.get({"next", "reward"}).slice(1, 0, 9).allclose(expected, 0, 6e-3));
  CHECK(steps.get("obs").size(2) == 11);

  rl::Collector resumed(builtin_environment(yaml), always(at::tensor({1.F, 0.F, 0.F})), {.seed = 1});
  resumed.load_state(testing::through_file(collector.state()));
  CHECK(equal(resumed.collect(12), collector.collect(12)));
}

}  // namespace tensordict::environments_test
