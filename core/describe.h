#pragma once

#include <tensordict/core/tensordict.h>

namespace tensordict {

/// The kind, the batch size, and each entry's key, shape and dtype, as `tensordict inspect --json` prints them, with
/// the names that `load` has `skipped`. Reads no values. A size in which the members of a lazy stack differ is -1.
std::string describe_json(const TensorDict& td, const std::vector<std::string>& skipped = {});

}  // namespace tensordict
