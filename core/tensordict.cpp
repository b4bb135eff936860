// The handle: construction, reading and binding single entries.

#include <tensordict/core/storage/uneven.h>
#include <tensordict/core/support/device.h>

#include <c10/util/accumulate.h>

namespace tensordict {

using namespace detail;

namespace {

constexpr std::size_t kUsualEntries = 4;

const char* sort_of(const Value& value) {
  return value.is_texts() ? "texts" : value.is_leaf() ? "a tensor" : "a nested tensordict";
}

void check_length(const Context& context, const Key& key) {
  if (key.size() > kMaxNesting) fail<KeyError>(context.op(), ": a key may have at most ", kMaxNesting, " names");
}

/// A value that the receiving level, of this batch size, may keep as its own.
Value owned(const Value& value, at::IntArrayRef batch) {
  if (value.is_texts()) return fit_texts(Access::tensor(value), batch);
  return value.is_leaf() ? value : wrap(snapshot(*Access::nested(value)));
}

/// If it is the `only_change`, that of a Plain tensordict needs no undoing.
void set_entry(Transaction& tx, Storage& root, const Key& key, const Value& given, bool only_change) {
  StoragePtr held;
  Storage* level = &root;
  std::size_t depth = 0;
  for (; depth + 1 < key.size(); ++depth) {
    StoragePtr child = level->child(key[depth]);
    if (!child && level->kind() != Kind::Plain && !has_entry(*level, key[depth]) &&
        complete_entry(tx, *level, key[depth], wrap(make_plain({})), 0)) {
      child = level->child(key[depth]);
    }
    if (!child) break;
    held = std::move(child);
    level = held.get();
    tx.enter(key[depth]);
  }
  const std::string& name = key[depth];
  Value value = owned(given, level->batch());
  if (depth + 1 == key.size()) {
    check_fits(tx, name, value, level->batch());
  } else {
    if (has_entry(*level, name)) fail<KeyError>(tx.at(name), " is a tensor, so it cannot hold ", quote_key(key));
    check_length(tx, key);
    Context inner = tx;
    for (std::size_t i = depth; i + 1 < key.size(); ++i) inner.enter(key[i]);
    check_fits(inner, key.back(), value, level->batch());
    for (std::size_t i = key.size() - 1; i > depth; --i) {
      PlainPtr wrapper = make_plain(level->batch());
      wrapper->reserve(kUsualEntries);
      wrapper->append(key[i], std::move(value));
      if (const PlainStorage* nested = plain_child(*wrapper->find(key[i]))) share_names(tx, *wrapper, key[i], *nested);
      value = wrap(std::move(wrapper));
    }
  }
  if (!value.is_leaf()) share_names(tx, *level, name, *plain_child(value));
  if (only_change && root.kind() == Kind::Plain) return as_plain(*level)->put(tx, name, std::move(value));
  level->bind(tx, name, std::move(value));
}

/// For a tensordict under construction, which an error discards, so there is nothing to undo.
void add_new_entry(PlainStorage& root, const Key& key, const Value& value) {
  Context context("TensorDict");
  check_length(context, key);
  PlainStorage* level = &root;
  for (std::size_t i = 0; i + 1 < key.size(); ++i) {
    const Value* found = level->find(key[i]);
    if (found == nullptr) {
      found = &level->append(key[i], wrap(make_plain(level->batch(), level->device())));
      plain_child(*found)->reserve(kUsualEntries);
    }
    if (found->is_leaf()) fail<KeyError>(context.at(key[i]), " is a tensor, so it cannot hold ", quote_key(key));
    level = plain_child(*found);
    context.enter(key[i]);
  }
  if (level->find(key.back()) != nullptr) fail<KeyError>(context.at(key.back()), " is given twice");
  if (value.is_tensor() && !level->device()) {
    check_fits(context, key.back(), value, level->batch());
    level->append(key.back(), value);
  } else {
    Value own = owned(value, level->batch());
    check_fits(context, key.back(), own, level->batch());
    if (const PlainStorage* nested = plain_child(own); nested != nullptr && !nested->dim_names().empty()) {
      Transaction tx(context.op());
      share_names(tx, root, key[0], *nested);
      share_names(tx, *level, key.back(), *nested);
      tx.commit();
    }
    level->put(context, key.back(), std::move(own));
  }
}

/// Undefined if `key` is missing or nested.
at::Tensor find_leaf(const StoragePtr& root, const Key& key) {
  if (const PlainStorage* plain = as_plain(*root)) {
    const Value* value = plain->find_nested(key);
    return value != nullptr ? Access::tensor(*value) : at::Tensor();
  }
  const StoragePtr level = find_parent(root, key);
  return level ? level->read(key.back()) : at::Tensor();
}

StoragePtr find_child(const StoragePtr& root, const Key& key) {
  const StoragePtr level = find_parent(root, key);
  return level ? level->child(key.back()) : nullptr;
}

/// Throws unless `key`, for which `find_leaf` gave `leaf`, is missing.
void refuse_other_sorts(const StoragePtr& root, const Key& key, const at::Tensor& leaf) {
  if (is_text(leaf)) fail<TypeError>("get: ", quote_key(key), " holds texts; use get_texts");
  if (find_child(root, key)) fail<TypeError>("get: ", quote_key(key), " is a nested tensordict; use get_tensordict");
}

}  // namespace

TensorDict::TensorDict(c10::ArrayRef<Item> items, at::IntArrayRef batch_size, std::optional<at::Device> device) {
  check_batch_size("TensorDict", batch_size);
  if (device) check_available("TensorDict", *device);
  PlainPtr plain = make_plain(batch_size, device);
  plain->reserve(items.size());
  for (const auto& [key, value] : items) add_new_entry(*plain, key, value);
  storage_ = std::move(plain);
}

Kind TensorDict::kind() const { return storage_->kind(); }

at::IntArrayRef TensorDict::batch_size() const {
  storage_->check();
  return storage_->batch();
}

int64_t TensorDict::size(int64_t dim) const {
  const at::IntArrayRef batch = batch_size();
  return batch[wrap_dim("size", dim, batch)];
}

int64_t TensorDict::numel() const { return c10::multiply_integers(batch_size()); }

std::optional<at::Device> TensorDict::device() const { return storage_->device(); }

at::Tensor TensorDict::get(const Key& key) const {
  at::Tensor leaf = find_leaf(storage_, key);
  if (leaf.defined() && !is_text(leaf)) return leaf;
  refuse_other_sorts(storage_, key, leaf);
  fail_missing("get", *storage_, key);
}

at::Tensor TensorDict::get(const Key& key, const at::Tensor& fallback) const {
  at::Tensor leaf = find_leaf(storage_, key);
  if (leaf.defined() && !is_text(leaf)) return leaf;
  refuse_other_sorts(storage_, key, leaf);
  return fallback;
}

std::vector<std::string> TensorDict::get_texts(const Key& key) const {
  const at::Tensor leaf = find_leaf(storage_, key);
  if (is_text(leaf)) return read_texts(leaf);
  if (!contains(key)) fail_missing("get_texts", *storage_, key);
  fail<TypeError>("get_texts: ", quote_key(key),
                  leaf.defined() ? " is a tensor; use get" : " is a nested tensordict; use get_tensordict");
}

TensorDict TensorDict::get_tensordict(const Key& key) const {
  if (StoragePtr child = find_child(storage_, key)) return wrap(std::move(child));
  if (is_text(find_leaf(storage_, key)))
    fail<TypeError>("get_tensordict: ", quote_key(key), " holds texts; use get_texts");
  if (contains(key)) fail<TypeError>("get_tensordict: ", quote_key(key), " is a tensor; use get");
  fail_missing("get_tensordict", *storage_, key);
}

bool TensorDict::contains(const Key& key) const {
  if (const PlainStorage* plain = as_plain(*storage_)) return plain->find_nested(key) != nullptr;
  const StoragePtr level = find_parent(storage_, key);
  return level && has_entry(*level, key.back());
}

TensorDict& TensorDict::set(const Key& key, const Value& value) {
  // Each step of a pipeline comes here, and a single change of a Plain level has nothing to undo.
  if (PlainStorage* plain = as_plain(*storage_); plain != nullptr && key.size() == 1 && value.is_tensor()) {
    const Context context("set");
    check_fits(context, key[0], value, plain->batch());
    plain->put(context, key[0], value);
    return *this;
  }
  Transaction tx("set", *storage_);
  if (value.is_leaf() || is_even(*Access::nested(value))) {
    set_entry(tx, *storage_, key, value, true);
  } else {
    for_each_holder(storage_, value.tensordict().copy(), [&](Storage& holder, const TensorDict& rows) {
      set_entry(tx, holder, key, rows, false);
      tx.leave_all();
    });
  }
  tx.commit();
  return *this;
}

Texts::Texts(std::vector<std::string> strings, at::IntArrayRef shape)
    : strings_(std::move(strings)), shape_(shape.vec()) {
  check_batch_size("Texts", shape);
  if (c10::multiply_integers(shape) != std::ssize(strings_)) {
    fail<ShapeError>("Texts: ", strings_.size(), " strings cannot have the shape ", shape);
  }
}

Value::Value(const Texts& texts) : tensor_(to_leaf(texts)) {}

const at::Tensor& Value::tensor() const {
  if (!is_tensor()) fail<TypeError>("this value is ", sort_of(*this), ", not a tensor");
  return tensor_;
}

Texts Value::texts() const {
  if (!is_texts()) fail<TypeError>("this value is ", sort_of(*this), ", not texts");
  return {read_texts(tensor_), tensor_.sizes()};
}

TensorDict Value::tensordict() const {
  if (is_leaf()) fail<TypeError>("this value is ", sort_of(*this), ", not a nested tensordict");
  return TensorDict(nested_);
}

EntryProxy::operator Value() && {
  if (StoragePtr child = find_child(Access::storage(owner_), key_)) return wrap(std::move(child));
  at::Tensor leaf = find_leaf(Access::storage(owner_), key_);
  if (!leaf.defined()) fail_missing("get", storage_of(owner_), key_);
  return leaf;
}

}  // namespace tensordict
