#pragma once

// The kinds that show another tensordict under a different batch: Sub and View.

#include <tensordict/core/index/batch_index.h>
#include <tensordict/core/storage/storage.h>

#include <functional>

namespace tensordict::detail {

/// Throws if a Sub may no longer be used.
using Guard = std::function<void()>;

/// The rows of `source` at `index`. A `guard` takes the place of the check that the source's batch size is unchanged.
StoragePtr make_sub(StoragePtr source, BatchIndex index, Guard guard = {});

/// The same, with `names` for its dimensions whatever the source calls them.
StoragePtr make_named_sub(StoragePtr source, BatchIndex index, DimNames names);

/// `source` with its elements in the same order under `batch`. Undoing such a View gives back its source, if the names
/// agree.
StoragePtr make_reshaped(const StoragePtr& source, at::IntArrayRef batch, Origins origins);

/// `source` with its batch dimensions in the order `dims`. Undoing such a View gives back its source, if the names
/// agree.
StoragePtr make_permuted(const StoragePtr& source, at::IntArrayRef dims);

/// `source` with only its first `dims` batch dimensions, among which are those of any lazy stack behind it.
StoragePtr make_shortened(const StoragePtr& source, std::size_t dims);

/// Writes a payload whose leading dimensions have the shape of `coordinates`, one tensor of positions for each batch
/// dimension of `target`. `shape` is that shape, which is all there is to go on if `target` has no dimensions.
void write_at(Transaction& tx, Storage& target, const std::string& name, at::IntArrayRef shape,
              const std::vector<at::Tensor>& coordinates, const Payload& payload);

/// The shape of `index` applied to `batch`, of which it may cover only the front. Checks that `payload` starts so.
Shape check_payload(const Transaction& tx, const std::string& name, at::IntArrayRef batch, const BatchIndex& index,
                    const Payload& payload);

}  // namespace tensordict::detail
