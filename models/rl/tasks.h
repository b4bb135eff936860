#pragma once

#include <tensordict/models/registry.h>
#include <tensordict/models/rl/simulator.h>

#include <filesystem>

namespace tensordict::detail {
void register_environments(Registry& registry);
void register_agents(Registry& registry);
}  // namespace tensordict::detail

namespace tensordict::rl::internal {

std::unique_ptr<Simulator> make_cart_pole();
std::unique_ptr<Simulator> make_pendulum();
std::unique_ptr<Simulator> make_hopper(const std::filesystem::path& model);

}  // namespace tensordict::rl::internal
