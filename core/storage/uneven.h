#pragma once

// Tensordicts that have no dense form, because the members of a lazy stack in or behind them differ. They are called
// uneven. An operation is written for even tensordicts, and these walks apply it to the even parts of the others.

#include <tensordict/core/storage/walk.h>

namespace tensordict::detail {

inline bool is_even(const Storage& storage) { return storage.kind() == Kind::Plain || !storage.members_differ(); }
inline bool is_even(const TensorDict& td) { return is_even(storage_of(td)); }
inline bool all_even(c10::ArrayRef<TensorDict> tensordicts) {
  return std::ranges::all_of(tensordicts, [](const TensorDict& td) { return is_even(td); });
}

/// Whether two even tensordicts agree in their keys, batch sizes, shapes, dtypes and devices.
bool are_alike(const Storage& a, const Storage& b);

/// `Storage::regrouped`, or `storage` itself. The result is even or a lazy stack.
StoragePtr regroup(const StoragePtr& storage);

/// The names at this level that only some members have, or that are a tensor in only some.
std::vector<std::string> partial_names(const Storage& level);

/// The elements of the uneven `source` that `arrange` brings into `batch` when it is given a tensor of the source's
/// batch shape. They stay tied to it, as Subs of its members in lazy stacks, and take `names`.
StoragePtr arrange_members(const StoragePtr& source, at::IntArrayRef batch, LeafFunction arrange, DimNames names);

/// `map_leaves` for a function that only picks and moves elements of the batch, which an uneven source allows too.
StoragePtr map_batch(const Storage& source, at::IntArrayRef batch, LeafFunction arrange, FindOrigins origins);

/// A Plain tensordict of the members stacked along `dim` if they are alike, and otherwise their lazy stack.
TensorDict restack(c10::ArrayRef<TensorDict> members, int64_t dim);

/// A new result that was put together from the members of `source`, with the names that `origins` gives it.
TensorDict with_names(TensorDict result, const TensorDict& source, at::IntArrayRef origins);

/// The dimension along which the first uneven one of `inputs` is stacked.
std::optional<int64_t> uneven_dim(c10::ArrayRef<TensorDict> inputs);

/// Cuts inputs of one batch size at the same places until all pieces are even, and visits those. Writes reach the
/// inputs.
void for_each_part(c10::ArrayRef<TensorDict> inputs, c10::function_ref<void(c10::ArrayRef<TensorDict>)> visit);

/// Puts together what `function` makes of each part, under the part's batch size. The result is Plain if it can be.
TensorDict map_parts(c10::ArrayRef<TensorDict> inputs,
                     c10::function_ref<TensorDict(c10::ArrayRef<TensorDict>)> function);
TensorDict map_parts(const TensorDict& input, c10::function_ref<TensorDict(const TensorDict&)> function);

/// Visits `target` with `value`; or, if only its members can hold that, each of them with its rows of `value`.
void for_each_holder(const StoragePtr& target, const TensorDict& value,
                     c10::function_ref<void(Storage&, const TensorDict&)> visit);

/// A pointer that owns nothing, for handles that end before `storage` does.
inline StoragePtr borrow(const Storage& storage) { return {StoragePtr(), const_cast<Storage*>(&storage)}; }

}  // namespace tensordict::detail
