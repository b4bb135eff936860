#pragma once

// The walks over nested levels that operations are made of.

#include <tensordict/core/storage/plain.h>
#include <tensordict/core/storage/transaction.h>

namespace tensordict::detail {

using LeafFunction = c10::function_ref<at::Tensor(const at::Tensor&)>;

/// A Plain tensordict with `function(leaf)` at each leaf, in which `batch` stands for the batch size of `source`.
/// The results are trusted to fit. Dimension names follow `origins`, or without it stay if the batch size does.
/// Here and in `zip_leaves`, the leaves may be texts; see text_leaf.h.
PlainPtr map_leaves(const Storage& source, at::IntArrayRef batch, LeafFunction function, FindOrigins origins = nullptr);

/// A Plain copy of the structure that shares the leaves.
PlainPtr snapshot(const Storage& source);

/// `td` itself if it is Plain, and otherwise a snapshot.
PlainPtr as_plain_or_snapshot(const TensorDict& td);

/// `map_leaves` for a leaf or a nested value, whose first `dims` dimensions become `batch`, without names.
Value map_value(const Value& value, std::size_t dims, at::IntArrayRef batch, LeafFunction function);

/// Like `map_leaves` over tensordicts with the same keys: `function` gets a leaf's name and its tensor in each.
/// Throws KeyError if the keys differ and ShapeError if nested batch sizes do.
using ZipFunction = c10::function_ref<at::Tensor(const std::string&, at::TensorList)>;
PlainPtr zip_leaves(Context& context, c10::ArrayRef<TensorDict> sources, at::IntArrayRef batch, ZipFunction function,
                    FindOrigins origins = nullptr);

bool has_entry(const Storage& level, const std::string& name);
bool holds_texts(const Storage& level, const std::string& name);
bool has_leaves(const Storage& level);
/// The keys of all leaves, and of the nested tensordicts too if asked, without reading anything.
Keys all_keys(const Storage& root, bool with_nested);
Keys text_keys(const Storage& root);

/// The level that would hold `key`, or null if there is none.
StoragePtr find_parent(const StoragePtr& root, const Key& key);
/// The level that holds `key`, which `context` enters. Throws KeyError if the entry is missing.
StoragePtr enter_parent(Context& context, const StoragePtr& root, const Key& key);
[[noreturn]] void fail_missing(std::string_view op, const Storage& root, const Key& key);

/// Throws unless `value` is a dense tensor or a tensordict whose shape starts with `batch`.
void check_fits(const Context& context, const std::string& name, const Value& value, at::IntArrayRef batch);

/// The result of ATen calls on `leaf`, the entry `name`. If ATen refuses its dtype or device, that is a TypeError.
at::Tensor for_leaf(const Context& context, const std::string& name, const at::Tensor& leaf,
                    c10::function_ref<at::Tensor()> calls);

/// Before `nested` is bound in `level`: the dimensions that they share take in `level` any names that only `nested`
/// has. Throws ShapeError if the two name one differently.
void share_names(Transaction& tx, Storage& level, const std::string& name, const Storage& nested);

/// Throws unless the leaves, one from each input, agree in dtype, device and shape apart from `free_dim` (-1 for none).
void check_alike(const Context& context, const std::string& name, at::TensorList leaves, int64_t free_dim);

/// Writes `source`, whose batch broadcasts, into `index` of `target`. With `adopt`, a target without leaves first
/// takes the source's keys.
void write_rows(Transaction& tx, Storage& target, const BatchIndex& index, const Storage& source, bool adopt);

/// Fills `index` of the entry `name`, leaf or nested.
void fill_entry(Transaction& tx, Storage& level, const std::string& name, const BatchIndex& index,
                const at::Scalar& value);
/// Fills `index` of every tensor, also of those that only some members of a lazy stack have.
void fill_level(Transaction& tx, Storage& level, const BatchIndex& index, const at::Scalar& value);

/// If some members of a lazy stack behind `level` have the entry `name`, gives the others zeros shaped as `like`, whose
/// first `dims` dimensions are its batch, and returns true. Binding the entry anew would wipe what those members hold.
bool complete_entry(Transaction& tx, Storage& level, const std::string& name, const Value& like, std::size_t dims);

/// Makes sure that `level` has the entry `name`: zeros shaped as `like`, wherever it is missing.
void add_zeros(Transaction& tx, Storage& level, const std::string& name, const Value& like, std::size_t dims);

/// `Storage::collect_owners` without repeats.
std::vector<PlainPtr> owners_of(Transaction& tx, Storage& level);

}  // namespace tensordict::detail
