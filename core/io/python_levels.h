#pragma once

// The nearest tensordicts to those of Python, which allows more.

#include <tensordict/core/io/json.h>
#include <tensordict/core/tensordict.h>

namespace tensordict::detail {

/// A level of `items`, whose keys are single names. A child with too few batch dimensions gets those of its parent.
/// A Plain level cannot hold a lazy stack whose members differ. If that is stacked along one of the dimensions of
/// `batch`, the level becomes a lazy stack along it too; if not, the members become its children "0", "1" and so on.
TensorDict make_level(std::vector<Item> items, at::IntArrayRef batch);

/// A lazy stack. Where the batch sizes of its members differ, the dimensions from there on become features.
TensorDict make_stack(std::vector<TensorDict> members, int64_t dim);

/// The rows or the view of `source` that the meta.json of one of Python's lazy classes describes.
TensorDict make_view(const TensorDict& source, const Json& meta);

}  // namespace tensordict::detail
