#include <tensordict/core/storage/derived.h>
#include <tensordict/core/storage/uneven.h>
#include <tensordict/core/storage/walk.h>
#include <tensordict/core/support/dtype.h>

#include <unordered_set>

namespace tensordict::detail {
namespace {

PlainPtr map_level(const Storage& source, std::size_t dims, at::IntArrayRef batch, LeafFunction function,
                   FindOrigins origins) {
  PlainPtr result = make_plain(replace_prefix(source.batch(), dims, batch), source.device());
  result->carry_names_of(source, dims, batch, origins);
  const auto mapped = [&](const Value& value) -> Value {
    if (value.is_leaf()) return function(Access::tensor(value));
    return wrap(map_level(*Access::nested(value), dims, batch, function, origins));
  };
  if (source.kind() == Kind::Plain) {
    result->fill_like(static_cast<const PlainStorage&>(source), mapped);
  } else {
    source.for_each([&](const std::string& name, const Value& value) { result->append(name, mapped(value)); });
  }
  return result;
}

class Zip {
 public:
  Zip(Context& context, std::size_t dims, at::IntArrayRef batch, ZipFunction function, FindOrigins origins)
      : context_(context), dims_(dims), batch_(batch), function_(function), origins_(origins) {}

  PlainPtr run(const std::vector<const PlainStorage*>& levels) {
    const PlainStorage& first = *levels[0];
    PlainPtr result = make_plain(replace_prefix(first.batch(), dims_, batch_), first.device());
    result->carry_names_of(first, dims_, batch_, origins_);
    result->reserve(first.entries().size());
    for (std::size_t i = 1; i < levels.size(); ++i) check_no_extra_keys(first, *levels[i], i);
    for (const Entry& entry : first.entries()) {
      result->append(entry.name,
                     entry.value.is_leaf() ? Value(join_leaves(levels, entry)) : wrap(join_children(levels, entry)));
    }
    return result;
  }

 private:
  void check_no_extra_keys(const PlainStorage& first, const PlainStorage& other, std::size_t input) const {
    if (other.entries().size() <= first.entries().size()) return;
    for (const auto& entry : other.entries()) {
      if (first.find(entry.name) == nullptr) {
        fail<KeyError>(context_.at(entry.name), " is in tensordict ", input, " but not in tensordict 0");
      }
    }
  }

  /// What input number `input` has for `entry`, which is one of the first input's.
  const Value& counterpart(const std::vector<const PlainStorage*>& levels, std::size_t input,
                           const Entry& entry) const {
    const EntryTable& entries = levels[input]->entries();
    const std::size_t place = entries.place_of(entry.name, levels[0]->entries().place_of(entry));
    if (place == EntryTable::kMissing) {
      fail<KeyError>(context_.at(entry.name), " is in tensordict 0 but not in tensordict ", input);
    }
    if (entries[place].is_leaf() != entry.value.is_leaf()) {
      fail<TypeError>(context_.at(entry.name), " is a tensor in only one of tensordicts 0 and ", input);
    }
    return entries[place];
  }

  at::Tensor join_leaves(const std::vector<const PlainStorage*>& levels, const Entry& entry) {
    leaves_.clear();
    for (std::size_t i = 0; i < levels.size(); ++i) leaves_.push_back(Access::tensor(counterpart(levels, i, entry)));
    return function_(entry.name, leaves_);
  }

  PlainPtr join_children(const std::vector<const PlainStorage*>& levels, const Entry& entry) {
    const std::string& name = entry.name;
    std::vector<const PlainStorage*> children;
    children.reserve(levels.size());
    for (std::size_t i = 0; i < levels.size(); ++i) {
      children.push_back(plain_child(counterpart(levels, i, entry)));
      const at::IntArrayRef extra = children[i]->batch().slice(levels[i]->batch().size());
      if (extra != children[0]->batch().slice(levels[0]->batch().size())) {
        fail<ShapeError>(context_.at(name), " has batch size ", children[0]->batch(), " in tensordict 0 but ",
                         children[i]->batch(), " in tensordict ", i);
      }
    }
    const Context::Descent descent(context_, name);
    return run(children);
  }

  Context& context_;
  std::size_t dims_;
  at::IntArrayRef batch_;
  ZipFunction function_;
  FindOrigins origins_;
  std::vector<at::Tensor> leaves_;
};

void collect_text_keys(Context& context, const PlainStorage& level, Keys& keys) {
  for (const auto& [name, value] : level.entries()) {
    if (value.is_texts()) keys.push_back(context.key(name));
    if (value.is_leaf()) continue;
    const Context::Descent descent(context, name);
    collect_text_keys(context, *plain_child(value), keys);
  }
}

void collect_keys(Context& context, const Storage& level, bool with_nested, Keys& keys) {
  for (const std::string& name : level.names()) {
    const StoragePtr child = level.child(name);
    if (!child || with_nested) keys.push_back(context.key(name));
    if (child) {
      const Context::Descent descent(context, name);
      collect_keys(context, *child, with_nested, keys);
    }
  }
}

void write_level(Transaction& tx, Storage& target, const BatchIndex& index, const Storage& source,
                 at::IntArrayRef source_batch) {
  source.for_each([&](const std::string& name, const Value& value) {
    const StoragePtr child = target.child(name);
    if (!child && !has_entry(target, name)) {
      fail<KeyError>(tx.at(name), " is not in the tensordict that is written to", suggest(name, target.names()));
    }
    if (value.is_leaf() == static_cast<bool>(child)) {
      fail<TypeError>(tx.at(name), " is a tensor on one side and a nested tensordict on the other");
    }
    if (child) {
      const Context::Descent descent(tx, name);
      write_level(tx, *child, index, *Access::nested(value), source_batch);
      return;
    }
    at::Tensor leaf = Access::tensor(value);
    if (source_batch != index.shape()) {
      const Shape sizes = replace_prefix(leaf.sizes(), source_batch.size(), index.shape());
      while (leaf.dim() > std::ssize(sizes)) leaf = leaf.squeeze(0);
      leaf = leaf.expand(sizes);
    }
    target.write(tx, name, index, {std::move(leaf)});
  });
}

Value zeros_like(const Value& like, std::size_t dims, at::IntArrayRef batch) {
  return map_value(like, dims, batch,
                   [&](const at::Tensor& leaf) { return blank_leaf(leaf, replace_prefix(leaf.sizes(), dims, batch)); });
}

void adopt_keys(Transaction& tx, Storage& target, const PlainStorage& like) {
  for (const auto& [name, value] : like.entries()) {
    check_fits(tx, name, value, target.batch());
    add_zeros(tx, target, name, value, target.batch().size());
    if (const StoragePtr child = target.child(name); child && !value.is_leaf()) {
      const Context::Descent descent(tx, name);
      adopt_keys(tx, *child, *plain_child(value));
    }
  }
}

/// `write_rows` where members differ on either side. `from` is the source's batch size without its leading ones.
void write_parts(Transaction& tx, Storage& target, const BatchIndex& index, const Storage& source, at::IntArrayRef from,
                 bool adopt) {
  TensorDict rows = wrap(make_sub(borrow(target), index));
  if (rows.numel() == 0) return;
  TensorDict values = wrap(borrow(source)).copy();
  if (values.batch_size() != index.shape()) values = values.reshape(from).expand(index.shape());
  // The last of a repeated index wins, so the parts must come in the order of its elements.
  if (std::ranges::any_of(index.steps(),
                          [](const auto& step) { return step.picks.defined() && step.picks.dim() > 1; })) {
    rows = rows.view({-1});
    values = values.flatten();
  }
  for_each_part({rows, values}, [&](c10::ArrayRef<TensorDict> pair) {
    write_rows(tx, storage_of(pair[0]), tx.keep(BatchIndex(pair[0].batch_size())), storage_of(pair[1]), adopt);
  });
}

}  // namespace

PlainPtr map_leaves(const Storage& source, at::IntArrayRef batch, LeafFunction function, FindOrigins origins) {
  return map_level(source, source.batch().size(), batch, function, origins);
}

PlainPtr snapshot(const Storage& source) {
  return map_leaves(source, source.batch(), [](const at::Tensor& leaf) { return leaf; });
}

PlainPtr as_plain_or_snapshot(const TensorDict& td) {
  const StoragePtr& storage = Access::storage(td);
  return storage->kind() == Kind::Plain ? std::static_pointer_cast<PlainStorage>(storage) : snapshot(*storage);
}

Value map_value(const Value& value, std::size_t dims, at::IntArrayRef batch, LeafFunction function) {
  if (value.is_leaf()) return function(Access::tensor(value));
  return wrap(map_level(*Access::nested(value), dims, batch, function, [&] { return Origins(batch.size(), kNewDim); }));
}

PlainPtr zip_leaves(Context& context, c10::ArrayRef<TensorDict> sources, at::IntArrayRef batch, ZipFunction function,
                    FindOrigins origins) {
  std::vector<PlainPtr> snapshots;
  std::vector<const PlainStorage*> levels;
  levels.reserve(sources.size());
  for (const TensorDict& source : sources) {
    const PlainStorage* plain = as_plain(storage_of(source));
    levels.push_back(plain != nullptr ? plain : snapshots.emplace_back(snapshot(storage_of(source))).get());
  }
  return Zip(context, levels[0]->batch().size(), batch, function, origins).run(levels);
}

bool has_entry(const Storage& level, const std::string& name) {
  if (level.kind() == Kind::Plain) return static_cast<const PlainStorage&>(level).find(name) != nullptr;
  return level.describe(name) || level.child(name);
}

bool holds_texts(const Storage& level, const std::string& name) {
  if (level.kind() == Kind::Plain) {
    const Value* value = static_cast<const PlainStorage&>(level).find(name);
    return value != nullptr && value->is_texts();
  }
  const std::optional<LeafInfo> leaf = level.describe(name);
  return leaf && leaf->dtype == kText;
}

bool has_leaves(const Storage& level) {
  if (level.kind() == Kind::Plain) {
    return std::ranges::any_of(static_cast<const PlainStorage&>(level).entries(), [](const auto& entry) {
      return entry.value.is_leaf() || has_leaves(*plain_child(entry.value));
    });
  }
  return std::ranges::any_of(level.names(), [&](const std::string& name) {
    const StoragePtr child = level.child(name);
    return !child || has_leaves(*child);
  });
}

Keys all_keys(const Storage& root, bool with_nested) {
  Context context("keys");
  Keys keys;
  collect_keys(context, root, with_nested, keys);
  return keys;
}

Keys text_keys(const Storage& root) {
  Keys keys;
  if (root.kind() == Kind::Plain) {
    Context context("keys");
    collect_text_keys(context, static_cast<const PlainStorage&>(root), keys);
  } else {
    keys = all_keys(root, false);
    std::erase_if(keys, [&](const Key& key) { return !holds_texts(*find_parent(borrow(root), key), key.back()); });
  }
  return keys;
}

StoragePtr find_parent(const StoragePtr& root, const Key& key) {
  StoragePtr level = root;
  for (std::size_t i = 0; level && i + 1 < key.size(); ++i) level = level->child(key[i]);
  return level;
}

StoragePtr enter_parent(Context& context, const StoragePtr& root, const Key& key) {
  StoragePtr level = find_parent(root, key);
  if (!level || !has_entry(*level, key.back())) fail_missing(context.op(), *root, key);
  for (std::size_t i = 0; i + 1 < key.size(); ++i) context.enter(key[i]);
  return level;
}

void fail_missing(std::string_view op, const Storage& root, const Key& key) {
  fail<KeyError>(op, ": there is no key ", quote_key(key), root.kind() == Kind::LazyStack ? " in every member" : "",
                 suggest(key.str(), dotted_names(all_keys(root, true))));
}

void check_fits(const Context& context, const std::string& name, const Value& value, at::IntArrayRef batch) {
  const at::Tensor& leaf = Access::tensor(value);
  if (value.is_leaf() && (!leaf.defined() || leaf.is_nested() || leaf.layout() != at::kStrided)) {
    fail<TypeError>(context.at(name), " must be a dense tensor, not an undefined, sparse or nested one");
  }
  const at::IntArrayRef sizes = value.is_leaf() ? leaf.sizes() : Access::nested(value)->batch();
  if (!starts_with(sizes, batch)) {
    fail<ShapeError>(context.at(name), value.is_leaf() ? " has shape " : " has batch size ", sizes,
                     ", which does not start with batch size ", batch);
  }
}

at::Tensor for_leaf(const Context& context, const std::string& name, const at::Tensor& leaf,
                    c10::function_ref<at::Tensor()> calls) try {
  return calls();
} catch (const c10::OutOfMemoryError&) {
  throw;
} catch (const c10::Error& error) {
  fail<TypeError>(context.at(name), " is ", dtype_name(leaf.scalar_type()), ": ", plain_message(error));
}

void share_names(Transaction& tx, Storage& level, const std::string& name, const Storage& nested) {
  const DimNames offered = resize_names(nested.dim_names(), level.batch().size());
  if (offered.empty()) return;
  const DimNames own = level.dim_names();
  DimNames names = own;
  names.resize(offered.size());
  for (std::size_t dim = 0; dim < offered.size(); ++dim) {
    if (offered[dim].empty() || offered[dim] == names[dim]) continue;
    if (!names[dim].empty() || std::ranges::count(names, offered[dim]) > 0) {
      fail<ShapeError>(tx.at(name), " has the dimension names ", show_names(nested.dim_names()),
                       ", which do not start with ", show_names(own), "; call set_names first");
    }
    names[dim] = offered[dim];
  }
  if (names != own) level.set_dim_names(tx, names);
}

void check_alike(const Context& context, const std::string& name, at::TensorList leaves, int64_t free_dim) {
  const at::Tensor& first = leaves[0];
  const at::IntArrayRef wanted = first.sizes();
  for (std::size_t i = 1; i < leaves.size(); ++i) {
    const at::Tensor& leaf = leaves[i];
    if (leaf.dtype() != first.dtype() || leaf.device() != first.device()) {
      fail<TypeError>(context.at(name), " is ", dtype_name(first.scalar_type()), " on ", first.device(),
                      " in tensordict 0 but ", dtype_name(leaf.scalar_type()), " on ", leaf.device(), " in tensordict ",
                      i);
    }
    if (!same_apart_from(leaf.sizes(), wanted, free_dim)) {
      fail<ShapeError>(context.at(name), " has shape ", wanted, " in tensordict 0 but ", leaf.sizes(),
                       " in tensordict ", i);
    }
  }
}

void write_rows(Transaction& tx, Storage& target, const BatchIndex& index, const Storage& source, bool adopt) {
  at::IntArrayRef from = source.batch();
  while (from.size() > index.shape().size() && from[0] == 1) from = from.slice(1);
  if (!broadcasts_to(from, index.shape())) {
    fail<ShapeError>(tx.op(), ": a value of batch size ", source.batch(), " does not broadcast to the batch size ",
                     index.shape(), " that is written to");
  }
  if (!is_even(target) || !is_even(source)) return write_parts(tx, target, index, source, from, adopt);
  if (adopt && !has_leaves(target)) {
    const PlainPtr like = map_leaves(source, target.batch(), [&](const at::Tensor& leaf) {
      return blank_leaf(leaf, {}).expand(replace_prefix(leaf.sizes(), source.batch().size(), target.batch()));
    });
    adopt_keys(tx, target, *like);
  }
  write_level(tx, target, index, source, source.batch());
}

void fill_entry(Transaction& tx, Storage& level, const std::string& name, const BatchIndex& index,
                const at::Scalar& value) {
  const StoragePtr child = level.child(name);
  if (!child) return level.write(tx, name, index, {{}, value});
  const Context::Descent descent(tx, name);
  fill_level(tx, *child, index, value);
}

void fill_level(Transaction& tx, Storage& level, const BatchIndex& index, const at::Scalar& value) {
  if (is_even(level)) {
    for (const std::string& name : level.names()) {
      if (!holds_texts(level, name)) fill_entry(tx, level, name, index, value);
    }
    return;
  }
  for_each_part(wrap(make_sub(borrow(level), index)), [&](c10::ArrayRef<TensorDict> part) {
    fill_level(tx, storage_of(part[0]), tx.keep(BatchIndex(part[0].batch_size())), value);
  });
}

bool complete_entry(Transaction& tx, Storage& level, const std::string& name, const Value& like, std::size_t dims) {
  if (level.kind() == Kind::Plain) return false;
  const std::vector<PlainPtr> owners = owners_of(tx, level);
  const auto lacks = [&](const PlainPtr& owner) { return owner->find(name) == nullptr; };
  if (std::ranges::all_of(owners, lacks)) return false;
  for (const PlainPtr& owner : owners) {
    if (lacks(owner)) owner->bind(tx, name, zeros_like(like, dims, owner->batch()));
  }
  if (!has_entry(level, name)) fail<TypeError>(tx.at(name), " is a tensor in only some members of a lazy stack");
  return true;
}

void add_zeros(Transaction& tx, Storage& level, const std::string& name, const Value& like, std::size_t dims) {
  if (has_entry(level, name) || complete_entry(tx, level, name, like, dims)) return;
  level.bind(tx, name, zeros_like(like, dims, level.batch()));
}

std::vector<PlainPtr> owners_of(Transaction& tx, Storage& level) {
  std::vector<PlainPtr> owners;
  level.collect_owners(tx, owners);
  if (owners.size() == 1) return owners;
  std::unordered_set<const PlainStorage*> seen;
  std::erase_if(owners, [&](const PlainPtr& owner) { return !seen.insert(owner.get()).second; });
  return owners;
}

}  // namespace tensordict::detail
