// Reading and writing rows.

#include <tensordict/core/storage/derived.h>
#include <tensordict/core/storage/uneven.h>
#include <tensordict/core/support/dtype.h>

#include <ATen/ops/repeat_interleave.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/where.h>

namespace tensordict {

using namespace detail;

namespace {

void write_entry(std::string_view op, const StoragePtr& root, const Key& key, const Value& value, Index index) {
  const BatchIndex rows = BatchIndex::parse(op, root->batch(), index);
  // Only the members that are written to need to have the entry.
  if (!rows.is_whole() && !is_even(*root)) return write_entry(op, make_sub(root, rows), key, value, {});
  Transaction tx(op, *root);
  const StoragePtr level = enter_parent(tx, root, key);
  const std::string& name = key.back();
  const std::optional<LeafInfo> info = level->describe(name);
  if (value.is_leaf() != info.has_value()) {
    fail<TypeError>(tx.at(name), " is a tensor on one side and a nested tensordict on the other");
  }
  if (info) {
    check_fits(tx, name, value, {});
    const Shape batch = replace_prefix(level->batch(), rows.source_dims(), rows.shape());
    at::Tensor leaf = Access::tensor(value);
    if (is_text(leaf)) leaf = fit_texts(leaf, info->alike ? concat(batch, info->features) : batch);
    const std::size_t features = info->features.size();
    const std::size_t leading = leaf.sizes().size() - std::min(features, leaf.sizes().size());
    if (leaf.sizes().size() < features || !broadcasts_to(leaf.sizes().slice(0, leading), batch)) {
      fail<ShapeError>(tx.at(name), " needs a value of shape ", concat(batch, info->features), ", but got ",
                       leaf.sizes(), "; only batch dimensions broadcast");
    }
    level->write(tx, name, rows, {leaf.expand(replace_prefix(leaf.sizes(), leading, batch))});
  } else {
    const StoragePtr child = level->child(name);
    tx.enter(name);
    write_rows(tx, *child, tx.keep(BatchIndex(child->batch(), rows.steps())), *Access::nested(value), false);
  }
  tx.commit();
}

void fill_rows(std::string_view op, Storage& root, const BatchIndex& rows, const at::Scalar& value) {
  Transaction tx(op, root);
  fill_level(tx, root, rows, value);
  tx.commit();
}

/// A mask with fewer dimensions may line up with the first ones, as in Python, or with the last, as it would on a
/// tensor.
at::Tensor expand_mask(std::string_view op, const at::Tensor& mask, at::IntArrayRef batch) {
  if (mask.scalar_type() != at::kBool)
    fail<TypeError>(op, ": the mask is ", dtype_name(mask.scalar_type()), ", not bool");
  const int64_t missing = std::ssize(batch) - mask.dim();
  const bool fits_last = broadcasts_to(mask.sizes(), batch);
  const bool fits_first = missing > 0 && broadcasts_to(mask.sizes(), batch.slice(0, mask.dim()));
  if (!fits_first && !fits_last) {
    fail<IndexError>(op, ": a mask of shape ", mask.sizes(), " does not broadcast to batch size ", batch);
  }
  // One value means the same either way.
  if (!fits_first || (fits_last && mask.numel() <= 1)) return mask.expand(batch);
  if (fits_last) {
    std::string first = "mask";
    std::string last = "mask";
    for (int64_t i = 0; i < missing; ++i) {
      first += ".unsqueeze(-1)";
      last += ".unsqueeze(0)";
    }
    fail<IndexError>(op, ": a mask of shape ", mask.sizes(),
                     " fits both the first and the last dimensions of batch size ", batch, "; pass ", first,
                     " for the first, or ", last, " for the last");
  }
  at::Tensor padded = mask;
  for (int64_t i = 0; i < missing; ++i) padded = padded.unsqueeze(-1);
  return padded.expand(batch);
}

constexpr const char* kMaskKey = "mask";

/// Lets a mask be cut into parts beside the tensordicts that it is for.
TensorDict as_tensordict(const at::Tensor& mask) { return {{{kMaskKey, mask}}, mask.sizes()}; }

at::Tensor choose(const at::Tensor& mask, const at::Tensor& leaf, const at::Tensor& other) {
  if (leaf.is_meta()) return leaf.clone();  // LibTorch has no `where` there.
  return at::where(mask.to(leaf.device()).reshape(concat(mask.sizes(), Shape(leaf.dim() - mask.dim(), 1))), leaf,
                   other);
}

/// A copy of the picked rows, where a lazy stack would give its members.
TensorDict copy_rows(const Storage& storage, const BatchIndex& rows) {
  return wrap(storage.kind() == Kind::LazyStack ? storage.Storage::index(rows) : storage.index(rows));
}

/// Whether texts have to be repeated over the last dimensions of `batch`.
bool is_short_text(const Value& value, at::IntArrayRef batch) {
  const at::Tensor& leaf = Access::tensor(value);
  return value.is_texts() && leaf.dim() < std::ssize(batch) && starts_with(batch, leaf.sizes());
}

/// Checks that `level` can take `batch`. A child keeps its own batch size unless that is shorter.
void check_new_batch(Context& context, const PlainStorage& level, at::IntArrayRef batch) {
  for (const auto& [name, value] : level.entries()) {
    const PlainStorage* child = plain_child(value);
    if (child != nullptr && starts_with(child->batch(), batch)) continue;
    if (child != nullptr && (starts_with(batch, child->batch()) || !has_leaves(*child))) {
      const Context::Descent descent(context, name);
      check_new_batch(context, *child, batch);
    } else if (!is_short_text(value, batch)) {
      check_fits(context, name, value, batch);
    }
  }
}

void apply_new_batch(PlainStorage& level, at::IntArrayRef batch) {
  level.set_batch(batch);
  for (const auto& entry : level.entries()) {
    if (is_short_text(entry.value, batch)) level.replace_leaf(entry, repeat_texts(Access::tensor(entry.value), batch));
    PlainStorage* child = plain_child(entry.value);
    if (child != nullptr && !starts_with(child->batch(), batch)) apply_new_batch(*child, batch);
  }
}

}  // namespace

TensorDict& TensorDict::set_(const Key& key, const Value& value) {
  write_entry("set_", storage_, key, value, {});
  return *this;
}

TensorDict& TensorDict::set_at_(const Key& key, const Value& value, Index index) {
  write_entry("set_at_", storage_, key, value, index);
  return *this;
}

TensorDict& TensorDict::update_(const TensorDict& other) {
  Transaction tx("update_", *storage_);
  const BatchIndex all(batch_size());
  write_rows(tx, *storage_, all, *other.storage_, false);
  tx.commit();
  return *this;
}

TensorDict& TensorDict::set_batch_size(at::IntArrayRef batch_size) {
  const Shape batch(batch_size);  // The argument may be a view of what is about to change.
  check_batch_size("set_batch_size", batch);
  PlainStorage* plain = as_plain(*storage_);
  if (plain == nullptr) {
    fail<TypeError>("set_batch_size: the batch size of a ", kind_name(kind()),
                    " follows from its source; call contiguous() first");
  }
  if (plain->parent() != nullptr && !starts_with(batch, plain->parent()->batch())) {
    fail<ShapeError>("set_batch_size: ", batch, " does not start with the parent's batch size ",
                     plain->parent()->batch());
  }
  Context context("set_batch_size");
  check_new_batch(context, *plain, batch);
  apply_new_batch(*plain, batch);
  return *this;
}

TensorDict TensorDict::index(Index index) const {
  return wrap(storage_->index(BatchIndex::parse("index", storage_->batch(), index)));
}

TensorDict& TensorDict::index_put_(Index index, const TensorDict& value) {
  Transaction tx("index_put_", *storage_);
  const BatchIndex rows = BatchIndex::parse(tx.op(), storage_->batch(), index);
  write_rows(tx, *storage_, rows, *value.storage_, true);
  tx.commit();
  return *this;
}

TensorDict TensorDict::sub(Index index) const {
  return wrap(make_sub(storage_, BatchIndex::parse("sub", batch_size(), index)));
}

TensorDict TensorDict::masked_select(const at::Tensor& mask) const {
  const at::IntArrayRef batch = batch_size();
  return copy_rows(*storage_, BatchIndex::parse("masked_select", batch, {expand_mask("masked_select", mask, batch)}));
}

TensorDict& TensorDict::masked_fill_(const at::Tensor& mask, const at::Scalar& value) {
  const std::string_view op = "masked_fill_";
  fill_rows(op, *storage_, BatchIndex::parse(op, batch_size(), {expand_mask(op, mask, batch_size())}), value);
  return *this;
}

TensorDict& TensorDict::fill_(const at::Scalar& value) {
  fill_rows("fill_", *storage_, BatchIndex(batch_size()), value);
  return *this;
}

TensorDict& TensorDict::fill_(const Key& key, const at::Scalar& value) {
  Transaction tx("fill_", *storage_);
  const BatchIndex all(batch_size());
  fill_entry(tx, *enter_parent(tx, storage_, key), key.back(), all, value);
  tx.commit();
  return *this;
}

TensorDict TensorDict::where(const at::Tensor& condition, const TensorDict& other) const {
  const at::IntArrayRef batch = batch_size();
  const at::Tensor mask = expand_mask("where", condition, batch);
  if (!broadcasts_to(other.batch_size(), batch)) {
    fail<ShapeError>("where: batch size ", other.batch_size(), " does not broadcast to ", batch);
  }
  const TensorDict alternative = other.expand(batch);
  if (!all_even({*this, alternative})) {
    return map_parts({*this, as_tensordict(mask), alternative},
                     [](c10::ArrayRef<TensorDict> parts) { return parts[0].where(parts[1].get(kMaskKey), parts[2]); });
  }
  Context context("where");
  return wrap(zip_leaves(context, {*this, alternative}, batch, [&](const std::string& name, at::TensorList pair) {
    check_alike(context, name, pair, -1);
    return joined(pair, [&](at::TensorList both) { return choose(mask, both[0], both[1]); });
  }));
}

TensorDict TensorDict::where(const at::Tensor& condition, const at::Scalar& other) const {
  const at::Tensor mask = expand_mask("where", condition, batch_size());
  if (!is_even(*this)) {
    return map_parts({*this, as_tensordict(mask)},
                     [&](c10::ArrayRef<TensorDict> parts) { return parts[0].where(parts[1].get(kMaskKey), other); });
  }
  Context context("where");
  return wrap(zip_leaves(context, *this, batch_size(), [&](const std::string& name, at::TensorList leaf) {
    if (is_text(leaf[0])) return clone_leaf(leaf[0]);
    check_holds(context, name, leaf[0].scalar_type(), other);
    return choose(mask, leaf[0], at::scalar_tensor(other, leaf[0].options()));
  }));
}

TensorDict TensorDict::gather(int64_t dim, const at::Tensor& index) const {
  const at::IntArrayRef batch = batch_size();
  dim = wrap_dim("gather", dim, batch);
  if (index.scalar_type() != at::kLong && index.scalar_type() != at::kInt) {
    fail<TypeError>("gather: the index is ", dtype_name(index.scalar_type()), ", not int64 or int32");
  }
  if (index.sizes().size() != batch.size()) {
    fail<ShapeError>("gather: an index of shape ", index.sizes(), " needs as many dimensions as batch size ", batch);
  }
  if (index.numel() > 0 && index.min().item<int64_t>() < 0) fail<IndexError>("gather: the index has negative values");
  std::vector<at::Tensor> positions = coordinates_of(index.sizes());
  positions[dim] = index;
  const std::vector<at::indexing::TensorIndex> picks(positions.begin(), positions.end());
  TensorDict result = copy_rows(*storage_, BatchIndex::parse("gather", batch, picks));
  if (has_names()) result.set_names(names());
  return result;
}

TensorDict TensorDict::repeat_interleave(int64_t repeats, std::optional<int64_t> dim) const {
  return repeat_interleave(at::scalar_tensor(repeats, at::kLong), dim);
}

TensorDict TensorDict::repeat_interleave(const at::Tensor& repeats, std::optional<int64_t> dim) const {
  constexpr std::string_view kOp = "repeat_interleave";
  if (this->dim() == 0 || (!dim && this->dim() > 1)) return flatten().repeat_interleave(repeats, dim);
  const int64_t along = wrap_dim(kOp, dim.value_or(0), batch_size());
  if (!repeats.defined() || !at::isIntegralType(repeats.scalar_type(), /*includeBool=*/false)) {
    fail<TypeError>(kOp, ": the repeats must be integers");
  }
  if (repeats.dim() > 1 || (repeats.numel() != 1 && repeats.numel() != size(along))) {
    fail<ShapeError>(kOp, ": expected one count, or one for each of ", size(along), " rows, got ", repeats.sizes());
  }
  const at::Tensor counts = repeats.to(at::kCPU, at::kLong);
  if (counts.lt(0).any().item<bool>()) fail<ShapeError>(kOp, ": a count is negative");
  const at::Tensor positions = at::repeat_interleave(counts.expand({size(along)}));
  return copy_rows(*storage_, BatchIndex::along(batch_size(), along, BatchIndex::Step::pick(positions)));
}

}  // namespace tensordict
