#pragma once

// Mistakes in how a model uses its data, which are refused before a run begins.

#include <tensordict/models/config/pipeline/steps.h>
#include <tensordict/models/dataset.h>

namespace tensordict::detail {

/// Throws ConfigError if one of `steps` would take an entry of `data` for something that it is not: a table's
/// categories for amounts, a mean for a code, or numbers that float32 blurs for exact ones.
void check_usage(const DataSource& data, std::span<const BuiltStep> steps);

/// Throws ConfigError, naming the key and the row, if stored rows hold a NaN that reaches the loss.
/// One that is masked, or in an entry that neither module reads, does no harm. Of each entry, the first 1,024 rows that
/// have one are tried. The modules are on `device`.
void check_gaps(TensorDictModule& model, TensorDictModule& loss, const DataSource& source, at::Device device);

}  // namespace tensordict::detail
