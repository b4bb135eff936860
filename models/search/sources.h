#pragma once

// The data types `tree` and `self_play`.

#include <tensordict/models/dataset.h>

#include <memory>

namespace tensordict::detail {

std::shared_ptr<Dataset> make_tree_data(const DataConfig& config);
std::shared_ptr<Dataset> make_self_play_data(const DataConfig& config);

}  // namespace tensordict::detail
