// The built-in environments' YAML types.

#include <tensordict/models/rl/tasks.h>

namespace tensordict::detail {
namespace {

rl::EnvironmentOptions get_batching(const Config& config, int64_t max_steps) {
  return {.count = config.get_count("count", 1),
          .max_steps = config.get_count("max_steps", max_steps, 0),
          .parallel = true};
}

}  // namespace

void register_environments(Registry& registry) {
  registry.add<rl::Environment>("cart_pole", [](const Config& config) {
    return rl::make_environment(rl::internal::make_cart_pole, get_batching(config, 500));
  });
  registry.add<rl::Environment>("pendulum", [](const Config& config) {
    return rl::make_environment(rl::internal::make_pendulum, get_batching(config, 200));
  });
  registry.add<rl::Environment>("hopper", [](const Config& config) {
    const auto path = config.get<std::filesystem::path>("path");
    return rl::make_environment([&] { return rl::internal::make_hopper(path); }, get_batching(config, 1000));
  });
}

}  // namespace tensordict::detail
