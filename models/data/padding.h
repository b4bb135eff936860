#pragma once

#include <tensordict/core/tensordict.h>

namespace tensordict::detail {

/// Entries [B, T, ...] that are padded at the end, and their mask: bool [B, T], true at real positions.
struct PaddedKeys {
  Key mask;
  Keys values;
};

/// The rows of `batch`, in parts of similar length that have only the padding they need. A part costs a pass through
/// the model, so a batch stays whole unless a cut saves a third of its positions.
std::vector<TensorDict> split_by_length(const TensorDict& batch, const std::vector<PaddedKeys>& sequences);

}  // namespace tensordict::detail
