#pragma once

#include <tensordict/models/recipe.h>

namespace tensordict::detail {

/// The return of `model` in the config's `env`, with its interval. Throws ConfigError if there is none.
Metrics evaluate_in_env(const ModulePtr& model, const Recipe::Episodes& episodes, const Config& root,
                        const Registry& registry);

/// The same for a built-in agent, and for any other algorithm if some of `episodes` is given; or else its own
/// evaluation.
Metrics evaluate_with(Algorithm& algorithm, const Recipe::Episodes& episodes, const Config& root,
                      const Registry& registry);

}  // namespace tensordict::detail
