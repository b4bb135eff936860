#pragma once

// The data type `tree`.

#include <tensordict/models/dataset.h>

#include <memory>

namespace tensordict::detail {

std::shared_ptr<Dataset> make_tree_data(const DataConfig& config);

}  // namespace tensordict::detail
