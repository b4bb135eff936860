#pragma once

#include <tensordict/models/config/pipeline/steps.h>
#include <tensordict/models/dataset.h>

namespace tensordict::detail {

/// Throws ConfigError if one of `steps` would take an entry of `data` for something that it is not: a table's
/// categories for amounts, a mean for a code, or numbers that float32 blurs for exact ones.
void check_usage(const DataSource& data, std::span<const BuiltStep> steps);

}  // namespace tensordict::detail
