#pragma once

#include <tensordict/core/tensordict.h>

namespace tensordict::detail {

/// Entries [B, T, ...] that are padded at the end, and their mask: bool [B, T], true at real positions.
struct PaddedKeys {
  Key mask;
  Keys values;
};

/// What a cut must save, since each part costs a pass through the model: both a share and a number of the positions.
struct LeastSaving {
  double share = 1.0 / 3;
  int64_t positions = 256;
};

/// The rows of `batch`, in parts of similar length that have only the padding they need.
std::vector<TensorDict> split_by_length(const TensorDict& batch, const std::vector<PaddedKeys>& sequences,
                                        const LeastSaving& least = {});

}  // namespace tensordict::detail
