#pragma once

#include <tensordict/models/recipe.h>

namespace tensordict::detail {

/// `algorithm`'s own evaluation or, for an agent, that of `episodes` with its interval. A program's own algorithm
/// counts as an agent if it has an `env` section and any of `episodes` is given. For others, that is a ConfigError.
Metrics evaluate_with(Algorithm& algorithm, const Recipe::Episodes& episodes, const Config& root,
                      const Registry& registry);

}  // namespace tensordict::detail
