// The built-in environments' YAML types.

#include <tensordict/models/config/pipeline/wrapper.h>
#include <tensordict/models/rl/frame_stack.h>
#include <tensordict/models/rl/tasks.h>

namespace tensordict::detail {
namespace {

struct Task {
  int64_t max_steps = 1000;
  int64_t count = 1;
  std::filesystem::path path{};
};

Fields task_fields(Task& o) {
  return {Field("count", o.count, "How many instances act at once.").at_least(1),
          Field("max_steps", o.max_steps, "The time limit of an episode; 0 for none.").at_least(0)};
}

Fields hopper_fields(Task& o) {
  return Fields{Field("path", o.path,
                      "The model: `gymnasium/envs/mujoco/assets/hopper.xml` of the Python package, or a variant with "
                      "the same joints and motors.")
                    .required()} +
         task_fields(o);
}

void add_task(Registry& registry, const char* type, std::unique_ptr<rl::Simulator> (*make)(const Task&),
              Fields (*table)(Task&), const Task& defaults, const char* about, const char* example = "") {
  const auto build = [=](const Config& config) {
    const Task task = read_fields(config, table, defaults);
    return rl::make_environment([&] { return make(task); },
                                {.count = task.count, .max_steps = task.max_steps, .parallel = true});
  };
  registry.add<rl::Environment>(type, build, {about, {table, defaults}, example});
}

std::shared_ptr<void> with_frames(const std::shared_ptr<void>& made, const Config& section) {
  return rl::stack_frames(std::static_pointer_cast<rl::Environment>(made), section.get_count("frames"));
}

}  // namespace

void register_environments(Registry& registry) {
  add_wrapper(registry, typeid(rl::Environment), {"frames", with_frames});
  add_task(
      registry, "cart_pole", [](const Task&) { return rl::internal::make_cart_pole(); }, task_fields, {500},
      "Gymnasium's CartPole-v1, step for step from the same seed: 4 observations and 2 choices.",
      "env: {type: cart_pole, count: 8}");
  add_task(
      registry, "pendulum", [](const Task&) { return rl::internal::make_pendulum(); }, task_fields, {200},
      "Gymnasium's Pendulum-v1, step for step from the same seed: 3 observations, and a torque from -2 to 2.");
  add_task(
      registry, "hopper", [](const Task& task) { return rl::internal::make_hopper(task.path); }, hopper_fields, {},
      "Gymnasium's Hopper-v5, which needs MuJoCo: 11 observations, and 3 torques from -1 to 1.");
}

}  // namespace tensordict::detail
