// Operations on keys and structure.

#include <tensordict/core/storage/uneven.h>

namespace tensordict {

using namespace detail;

namespace {

void merge(Transaction& tx, Storage& target, const PlainStorage& source) {
  if (PlainStorage* plain = as_plain(target); plain != nullptr && plain->entries().size() == 0) {
    plain->reserve(source.entries().size());
  }
  for (const auto& [name, value] : source.entries()) {
    const PlainStorage* from = plain_child(value);
    if (from == nullptr) {
      check_fits(tx, name, value, target.batch());
      target.bind(tx, name, value);
      continue;
    }
    if (!target.child(name)) {
      // A source with fewer batch dimensions is welcome if its leaves fit, at any depth.
      const at::IntArrayRef batch = starts_with(target.batch(), from->batch()) ? target.batch() : from->batch();
      const PlainPtr added = make_plain_like(*from);
      added->set_batch(batch);
      added->set_device(std::nullopt);
      const Value level = wrap(added);
      check_fits(tx, name, level, target.batch());
      share_names(tx, target, name, *from);
      if (!has_entry(target, name)) complete_entry(tx, target, name, level, target.batch().size());
      if (!target.child(name)) target.bind(tx, name, level);
    }
    const Context::Descent descent(tx, name);
    merge(tx, *target.child(name), *from);
  }
}

/// Moves an entry of `owner` between levels, making those that are missing.
void move_entry(Transaction& tx, const PlainPtr& owner, const Key& from, const Key& to) {
  const auto source = std::static_pointer_cast<PlainStorage>(find_parent(owner, from));
  if (find_parent(owner, to) == source) return source->rename(tx, from.back(), to.back());
  Value value = source->remove(tx, from.back());
  if (!value.is_leaf()) value = wrap(snapshot(*plain_child(value)));
  StoragePtr level = owner;
  Context context(tx.op());
  for (std::size_t i = 0; i + 1 < to.size(); ++i) {
    if (!has_entry(*level, to[i])) level->bind(tx, to[i], wrap(make_plain(level->batch())));
    level = level->child(to[i]);
    if (!level) fail<KeyError>(context.at(to[i]), " is a tensor, so it cannot hold ", quote_key(to));
    context.enter(to[i]);
  }
  check_fits(context, to.back(), value, level->batch());
  level->bind(tx, to.back(), std::move(value));
}

/// Adds the entry at `key` of `source`, and the levels above it, to `result`.
bool copy_entry(PlainStorage& result, const Storage& source, const Key& key, std::size_t depth) {
  const std::string& name = key[depth];
  const StoragePtr child = source.child(name);
  if (depth + 1 == key.size()) {
    Value value = child ? Value(wrap(snapshot(*child))) : Value(source.read(name));
    if (!child && !Access::tensor(value).defined()) return false;
    result.put(Context("select"), name, std::move(value));
    return true;
  }
  if (!child) return false;
  if (result.find(name) == nullptr) result.append(name, wrap(make_plain_like(*child)));
  return copy_entry(*plain_child(*result.find(name)), *child, key, depth + 1);
}

PlainPtr copy_without(const Storage& source, const std::vector<const Key*>& keys, std::size_t depth) {
  std::unordered_map<std::string_view, std::vector<const Key*>> by_name;
  for (const Key* key : keys) by_name[(*key)[depth]].push_back(key);
  PlainPtr result = make_plain_like(source);
  const std::vector<std::string> names = source.names();
  const std::vector<const Key*> none;
  result->reserve(names.size());
  for (const std::string& name : names) {
    const auto found = by_name.find(name);
    const std::vector<const Key*>& below = found != by_name.end() ? found->second : none;
    if (std::ranges::any_of(below, [&](const Key* key) { return key->size() == depth + 1; })) continue;
    const StoragePtr child = source.child(name);
    result->append(name, child ? Value(wrap(copy_without(*child, below, depth + 1))) : Value(source.read(name)));
  }
  return result;
}

PlainPtr empty_level(const TensorDict& td) {
  storage_of(td).check();
  return make_plain_like(storage_of(td));
}

void check_separator(std::string_view op, const std::string& separator) {
  if (separator.empty()) fail<KeyError>(op, ": the separator is empty");
}

Key split_name(const std::string& name, const std::string& separator) {
  std::vector<std::string> path;
  for (std::size_t start = 0; start <= name.size();) {
    const std::size_t stop = std::min(name.find(separator, start), name.size());
    if (stop == start) fail<KeyError>("unflatten_keys: ", quote(name), " splits into an empty name");
    path.push_back(name.substr(start, stop - start));
    start = stop + separator.size();
  }
  return path;
}

}  // namespace

Keys TensorDict::keys(Scope scope) const {
  if (scope != Scope::Top) {
    Keys leaves = all_keys(*storage_, false);
    if (scope == Scope::Tensors) {
      std::erase_if(leaves, [&](const Key& key) { return holds_texts(*find_parent(storage_, key), key.back()); });
    }
    return leaves;
  }
  const std::vector<std::string> names = storage_->names();
  return {names.begin(), names.end()};
}

std::vector<Item> TensorDict::items(Scope scope) const {
  std::vector<Item> items;
  for (Key& key : keys(scope)) {
    Value value = (*this)[key];
    items.push_back({std::move(key), std::move(value)});
  }
  return items;
}

std::vector<Value> TensorDict::values(Scope scope) const {
  std::vector<Value> values;
  for (Item& item : items(scope)) values.push_back(std::move(item.value));
  return values;
}

TensorDict& TensorDict::update(const TensorDict& other) {
  const TensorDict source = other.copy();
  Transaction tx("update", *storage_);
  for_each_holder(storage_, source,
                  [&](Storage& holder, const TensorDict& rows) { merge(tx, holder, *as_plain_or_snapshot(rows)); });
  tx.commit();
  return *this;
}

TensorDict& TensorDict::update(const TensorDict& other, const Keys& keys) {
  return update(other.select(keys, /*strict=*/false));
}

TensorDict& TensorDict::update_(const TensorDict& other, const Keys& keys) {
  return update_(other.select(keys, /*strict=*/false));
}

at::Tensor TensorDict::set_default(const Key& key, const at::Tensor& value) {
  if (!contains(key)) set(key, value);
  return get(key);
}

TensorDict& TensorDict::erase(const Key& key) {
  Transaction tx("erase", *storage_);
  const StoragePtr level = enter_parent(tx, storage_, key);
  for (const PlainPtr& owner : owners_of(tx, *level)) {
    // The members of a lazy stack that a Sub does not show may lack the entry.
    if (owner->find(key.back()) != nullptr) owner->remove(tx, key.back());
  }
  tx.commit();
  return *this;
}

at::Tensor TensorDict::pop(const Key& key) {
  if (!contains(key)) fail_missing("pop", *storage_, key);
  at::Tensor leaf = get(key);
  erase(key);
  return leaf;
}

TensorDict& TensorDict::rename_key(const Key& from, const Key& to) {
  if (!contains(from)) fail_missing("rename_key", *storage_, from);
  if (from == to) return *this;
  Transaction tx("rename_key", *storage_);
  for (const PlainPtr& owner : owners_of(tx, *storage_)) {
    if (owner->find_nested(from) == nullptr) continue;
    if (owner->find_nested(to) != nullptr) {
      fail<KeyError>("rename_key: ", quote_key(from), " cannot become ", quote_key(to), ", which is taken");
    }
    move_entry(tx, owner, from, to);
  }
  tx.commit();
  return *this;
}

TensorDict TensorDict::select(const Keys& keys) const {
  if (!is_even(*this)) {
    for (const Key& key : keys) {
      if (!contains(key)) fail_missing("select", *storage_, key);
    }
    return map_parts(*this, [&](const TensorDict& part) { return part.select(keys); });
  }
  PlainPtr result = empty_level(*this);
  result->reserve(keys.size());
  for (const Key& key : keys) {
    if (!copy_entry(*result, *storage_, key, 0)) fail_missing("select", *storage_, key);
  }
  return wrap(std::move(result));
}

TensorDict TensorDict::select(const Keys& keys, bool strict) const {
  if (strict) return select(keys);
  if (!is_even(*this)) return map_parts(*this, [&](const TensorDict& part) { return part.select(keys, false); });
  Keys present = keys;
  std::erase_if(present, [&](const Key& key) { return !contains(key); });
  return select(present);
}

TensorDict TensorDict::exclude(const Keys& keys) const {
  if (!is_even(*this)) return map_parts(*this, [&](const TensorDict& part) { return part.exclude(keys); });
  std::vector<const Key*> all;
  all.reserve(keys.size());
  for (const Key& key : keys) all.push_back(&key);
  return wrap(copy_without(*storage_, all, 0));
}

TensorDict TensorDict::flatten_keys(const std::string& separator) const {
  check_separator("flatten_keys", separator);
  if (!is_even(*this)) return map_parts(*this, [&](const TensorDict& part) { return part.flatten_keys(separator); });
  PlainPtr result = empty_level(*this);
  for (const auto& [key, value] : copy().items(Scope::Leaves)) {
    std::string name = key[0];
    for (std::size_t i = 1; i < key.size(); ++i) name.append(separator).append(key[i]);
    if (result->find(name) != nullptr) {
      fail<KeyError>("flatten_keys: two keys would both become ", quote(name), "; choose another separator");
    }
    result->append(std::move(name), value);
  }
  return wrap(std::move(result));
}

TensorDict TensorDict::unflatten_keys(const std::string& separator) const {
  check_separator("unflatten_keys", separator);
  if (!is_even(*this)) return map_parts(*this, [&](const TensorDict& part) { return part.unflatten_keys(separator); });
  TensorDict result = empty();
  const PlainPtr source = snapshot(*storage_);
  // Whole names go first, so that "a.b" joins a nested "a" wherever that stands.
  for (const bool splits : {false, true}) {
    for (const auto& [name, value] : source->entries()) {
      const Key key = split_name(name, separator);
      if ((key.size() > 1) != splits) continue;
      if (result.contains(key)) fail<KeyError>("unflatten_keys: two entries would have the key ", quote_key(key));
      result.set(key, value);
    }
  }
  Keys order;
  for (const auto& entry : source->entries()) {
    const Key top = split_name(entry.name, separator)[0];
    if (order.empty() || order.back() != top) order.push_back(top);
  }
  return result.select(order);
}

TensorDict TensorDict::copy() const {
  if (!is_even(*this)) return map_parts(*this, [](const TensorDict& part) { return part.copy(); });
  return wrap(snapshot(*storage_));
}

TensorDict TensorDict::empty() const { return wrap(empty_level(*this)); }

bool TensorDict::is_empty() const {
  if (is_even(*this)) return !has_leaves(*storage_);
  bool empty = true;
  for_each_part(*this, [&](c10::ArrayRef<TensorDict> part) { empty = empty && part[0].is_empty(); });
  return empty;
}

TensorDict& TensorDict::lock_() {
  storage_->set_locked(true, false);
  return *this;
}

TensorDict& TensorDict::unlock_() {
  storage_->set_locked(false, true);
  storage_->set_locked(false, false);
  return *this;
}

bool TensorDict::is_locked() const { return storage_->is_locked(); }

}  // namespace tensordict
