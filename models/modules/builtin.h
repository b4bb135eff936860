#pragma once

#include <tensordict/models/registry.h>

namespace tensordict::detail {

void register_composition(Registry& registry);
void register_folds(Registry& registry);
void register_layers(Registry& registry);
void register_policies(Registry& registry);
void register_losses(Registry& registry);
void register_transformer(Registry& registry);

}  // namespace tensordict::detail
