#pragma once

#include <tensordict/models/config/source.h>

namespace tensordict::detail {

/// Throws ConfigError, naming the key and the row, if stored rows hold a NaN that reaches the loss.
/// One that is masked, or in an entry that neither module reads, does no harm. Of each entry, the first 1,024 rows that
/// have one are tried. The modules are on `device`.
void check_gaps(TensorDictModule& model, TensorDictModule& loss, const DataSource& source, at::Device device);

}  // namespace tensordict::detail
