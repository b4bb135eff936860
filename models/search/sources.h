#pragma once

// The data sources `tree` and `self_play`.

#include <tensordict/models/config.h>
#include <tensordict/models/data.h>

#include <memory>

namespace tensordict::detail {

std::shared_ptr<DataSource> make_tree_source(const Config& config);
std::shared_ptr<DataSource> make_self_play_source(const Config& config);

}  // namespace tensordict::detail
