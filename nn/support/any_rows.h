#pragma once

#include <tensordict/nn/accelerate.h>

namespace tensordict::detail {

/// As `accelerate`, for batches that each have another number of rows, with `module` as the step `name`. One plan then
/// serves them all, as it does unasked when the batch is a forest.
std::shared_ptr<AcceleratedModule> accelerate_any_rows(ModulePtr module, std::string name);

}  // namespace tensordict::detail
