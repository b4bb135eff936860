#pragma once

#include <tensordict/models/config.h>
#include <tensordict/nn/probabilistic.h>

namespace tensordict::detail {

/// The options of the distribution called `name` in configs, with `low` and `high` read for a tanh_normal.
ProbabilisticOptions get_family(const Config& config, const std::string& name);

}  // namespace tensordict::detail
