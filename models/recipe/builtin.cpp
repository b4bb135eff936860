#include <tensordict/models/data/sources.h>
#include <tensordict/models/games/builtin.h>
#include <tensordict/models/model/exported/module.h>
#include <tensordict/models/modules/builtin.h>
#include <tensordict/models/rl/python/types.h>
#include <tensordict/models/rl/tasks.h>
#include <tensordict/models/train/builtin.h>

namespace tensordict {

Registry Registry::builtin() {
  Registry registry;
  detail::register_composition(registry);
  detail::register_layers(registry);
  detail::register_folds(registry);
  detail::register_policies(registry);
  detail::register_losses(registry);
  detail::register_transformer(registry);
  detail::register_exported(registry);
  detail::register_data(registry);
  detail::register_game_trees(registry);
  detail::register_environments(registry);
  detail::register_python_environments(registry);
  detail::register_games(registry);
  detail::register_self_play(registry);
  detail::register_supervised(registry);
  detail::register_agents(registry);
  return registry;
}

}  // namespace tensordict
