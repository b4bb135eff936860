// The one file that sees MuJoCo's headers.

#include <tensordict/core/support/message.h>
#include <tensordict/models/mujoco.h>

#include <c10/util/Exception.h>

#ifdef TENSORDICT_HAS_MUJOCO
#include <dlfcn.h>
#include <mujoco/mujoco.h>
#endif

#include <algorithm>
#include <array>
#include <cmath>
#include <mutex>

namespace tensordict::rl {
namespace {

using detail::fail;

/// What a simulator sees of its model and its state.
struct PhysicalState {
  std::span<double> positions;
  std::span<double> velocities;
  std::span<double> controls;
  std::vector<float> low;
  std::vector<float> high;
  double seconds = 0;  // of one step of the physics
};

#ifdef TENSORDICT_HAS_MUJOCO
constexpr bool kHasMujoco = true;

/// Those that come with MuJoCo: beside its programs in a release or a conda package, and beside the library in a wheel.
void load_plugins() {
  Dl_info library{};
  if (dladdr(mj_versionString(), &library) == 0) return;
  const std::filesystem::path folder = std::filesystem::path(library.dli_fname).parent_path();
  for (const char* place : {"../bin/mujoco_plugin", "plugin"}) {
    if (std::filesystem::is_directory(folder / place)) mj_loadAllPluginLibraries((folder / place).c_str(), nullptr);
  }
}

void set_up_mujoco() {
  static std::once_flag once;
  std::call_once(once, [] {
    // Its own handlers end the process, and write a log file into the working directory.
    if (mju_user_error == nullptr) mju_user_error = [](const char* text) { fail<Error>("MuJoCo: ", text); };
    if (mju_user_warning == nullptr) mju_user_warning = [](const char* text) { TORCH_WARN("MuJoCo: ", text); };
    load_plugins();
  });
}

class Engine : public PhysicalState {
 public:
  explicit Engine(const std::filesystem::path& path) {
    if (!std::filesystem::is_regular_file(path)) fail<IoError>(path.string(), ": there is no such model file");
    set_up_mujoco();
    std::array<char, 1024> error{};
    model_.reset(mj_loadXML(path.c_str(), nullptr, error.data(), error.size()));
    if (model_ == nullptr) {
      std::ranges::replace(error, '\n', ' ');
      fail<IoError>(path.string(), ": MuJoCo cannot load it: ", error.data());
    }
    if (model_->nu == 0) fail<ConfigError>(path.string(), ": the model has no actuator");
    for (int64_t i = 0; i < model_->nu; ++i) {
      if (!model_->actuator_ctrllimited[i]) fail<ConfigError>(path.string(), ": control ", i, " needs a ctrlrange");
      low.push_back(static_cast<float>(model_->actuator_ctrlrange[2 * i]));
      high.push_back(static_cast<float>(model_->actuator_ctrlrange[2 * i + 1]));
    }
    data_.reset(mj_makeData(model_.get()));
    positions = std::span(data_->qpos, model_->nq);
    velocities = std::span(data_->qvel, model_->nv);
    controls = std::span(data_->ctrl, model_->nu);
    seconds = model_->opt.timestep;
  }

  void reset() { mj_resetData(model_.get(), data_.get()); }
  void forward() { mj_forward(model_.get(), data_.get()); }

  void step() {
    mj_step(model_.get(), data_.get());
    // MuJoCo would go on from the model's first state, as if nothing had happened.
    for (const int kind : {mjWARN_BADQPOS, mjWARN_BADQVEL, mjWARN_BADQACC}) {
      const mjWarningStat& seen = data_->warning[kind];
      if (seen.number > 0) fail<Error>("MuJoCo: ", mju_warningText(kind, seen.lastinfo));
    }
  }

  std::span<const double> sensor(const std::string& name) const {
    const int id = mj_name2id(model_.get(), mjOBJ_SENSOR, name.c_str());
    if (id < 0) fail<KeyError>("the model has no sensor ", detail::quote(name));
    return std::span(data_->sensordata + model_->sensor_adr[id], model_->sensor_dim[id]);
  }

 private:
  std::unique_ptr<mjModel, decltype(&mj_deleteModel)> model_{nullptr, &mj_deleteModel};
  std::unique_ptr<mjData, decltype(&mj_deleteData)> data_{nullptr, &mj_deleteData};
};
#else
constexpr bool kHasMujoco = false;

struct Engine : PhysicalState {
  explicit Engine(const std::filesystem::path& /*path*/) {
    fail<ConfigError>("this build has no MuJoCo; install it (libmujoco on conda-forge) and build again");
  }
  void reset() {}
  void forward() {}
  void step() {}
  std::span<const double> sensor(const std::string& /*name*/) const { return {}; }
};
#endif

}  // namespace

bool has_mujoco() { return kHasMujoco; }

struct MujocoSimulator::Physics {
  MujocoOptions options;
  Engine engine;
  std::vector<double> previous_positions{};
};

MujocoSimulator::MujocoSimulator(const MujocoOptions& options) {
  if (options.frame_skip < 1) {
    fail<ConfigError>("MujocoSimulator: frame_skip must be at least 1, got ", options.frame_skip);
  }
  if (!std::isfinite(options.reset_noise) || options.reset_noise < 0) {
    fail<ConfigError>("MujocoSimulator: reset_noise must be finite and at least 0, got ", options.reset_noise);
  }
  physics_ = std::make_unique<Physics>(Physics{options, Engine(options.path)});
}

MujocoSimulator::~MujocoSimulator() = default;

Spaces MujocoSimulator::spaces() const {
  return {.observations = std::ssize(positions()) + std::ssize(velocities()),
          .low = physics_->engine.low,
          .high = physics_->engine.high};
}

void MujocoSimulator::observe(std::span<float> obs) const {
  if (obs.size() != positions().size() + velocities().size()) {
    fail<ShapeError>("MujocoSimulator: a subclass that changes the number of observations must override observe");
  }
  const auto narrow = [](double x) { return static_cast<float>(x); };
  std::ranges::transform(velocities(), std::ranges::transform(positions(), obs.begin(), narrow).out, narrow);
}

void MujocoSimulator::reset(std::uint64_t seed, std::span<float> obs) {
  Engine& engine = physics_->engine;
  const double noise = physics_->options.reset_noise;
  engine.reset();
  Random random(seed);
  for (double& position : engine.positions) position += random.uniform(-noise, noise);
  for (double& velocity : engine.velocities) velocity += random.uniform(-noise, noise);
  begin(engine.positions, engine.velocities, random);
  engine.forward();
  physics_->previous_positions.assign(engine.positions.begin(), engine.positions.end());
  observe(obs);
}

Outcome MujocoSimulator::step(std::span<const float> action, std::span<float> obs) {
  Engine& engine = physics_->engine;
  if (action.size() != engine.controls.size()) {
    fail<ShapeError>("MujocoSimulator: the action has ", action.size(), " numbers, and the model ",
                     engine.controls.size(), " controls");
  }
  physics_->previous_positions.assign(engine.positions.begin(), engine.positions.end());
  std::ranges::copy(action, engine.controls.begin());
  for (int64_t i = 0; i < physics_->options.frame_skip; ++i) engine.step();
  const Outcome judged = outcome(action);
  observe(obs);
  return judged;
}

std::span<const double> MujocoSimulator::positions() const { return physics_->engine.positions; }
std::span<const double> MujocoSimulator::velocities() const { return physics_->engine.velocities; }
std::span<const double> MujocoSimulator::previous_positions() const { return physics_->previous_positions; }
std::span<const double> MujocoSimulator::sensor(const std::string& name) const { return physics_->engine.sensor(name); }

double MujocoSimulator::seconds_per_step() const {
  return physics_->engine.seconds * static_cast<double>(physics_->options.frame_skip);
}

}  // namespace tensordict::rl
