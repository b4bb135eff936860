#pragma once

#include <tensordict/models/registry.h>

namespace tensordict::detail {

// Each family of built-in types adds itself.
void register_composition(Registry& registry);
void register_layers(Registry& registry);
void register_policies(Registry& registry);
void register_losses(Registry& registry);
void register_transformer(Registry& registry);
void register_data(Registry& registry);
void register_tree_data(Registry& registry);
void register_games(Registry& registry);
void register_self_play(Registry& registry);
void register_supervised(Registry& registry);

}  // namespace tensordict::detail
