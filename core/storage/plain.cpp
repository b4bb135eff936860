#include <tensordict/core/storage/plain.h>
#include <tensordict/core/storage/transaction.h>

namespace tensordict::detail {

at::Tensor move_leaf(const Context& context, const std::string& name, const at::Tensor& leaf, at::Device device,
                     bool non_blocking) {
  if (is_text(leaf)) return leaf;
  if (leaf.is_meta() && !device.is_meta()) {
    fail<TypeError>(context.at(name), " is on the meta device, and has no values to move to ", device);
  }
  return leaf.to(device, non_blocking);
}

PlainStorage::~PlainStorage() {
  for (const Entry& entry : entries_) {
    if (PlainStorage* child = plain_child(entry.value)) child->parent_ = nullptr;
  }
}

void PlainStorage::set_locked(bool locked, bool dry_run) {
  if (!locked && in_tree_) fail<LockedError>("unlock_: the keys of a tree's nodes are fixed");
  if (!locked && parent_ != nullptr && parent_->locked_) {
    fail<LockedError>("unlock_: this tensordict is nested in a locked one; unlock that one instead");
  }
  if (!dry_run) lock_all(locked);
}

void PlainStorage::lock_all(bool locked) {
  locked_ = locked;
  for (const Entry& entry : entries_) {
    if (PlainStorage* child = plain_child(entry.value)) child->lock_all(locked);
  }
}

void PlainStorage::set_dim_names(Transaction& tx, const DimNames& names) {
  tx.on_rollback([self = shared_from_this(), old = dim_names_] { self->dim_names_ = old; });
  dim_names_ = names;
  DimNames front = names;
  front.resize(batch_.size());
  for (const auto& [name, value] : entries_) {
    PlainStorage* child = plain_child(value);
    if (child == nullptr) continue;
    for (std::size_t dim = front.size(); dim < child->dim_names_.size(); ++dim) {
      const std::string& own = child->dim_names_[dim];
      if (!own.empty() && std::ranges::count(front, own) > 0) {
        fail<ShapeError>(tx.at(name), " already has the name ", quote(own), " for its dimension ", dim);
      }
    }
    const Context::Descent descent(tx, name);
    child->set_dim_names(tx, replace_front(child->dim_names_, child->batch_.size(), front));
  }
}

void PlainStorage::take_names(const Storage& source, std::size_t dims, at::IntArrayRef batch, FindOrigins origins) {
  dim_names_ = source.dim_names();
  if (dim_names_.empty() || (!origins && source.batch().slice(0, dims) == batch)) return;
  dim_names_ = carry_names(dim_names_, dims, origins ? origins() : Origins(batch.size(), kNewDim));
}

void PlainStorage::adopt(const Value& value) {
  PlainStorage* child = plain_child(value);
  if (child == nullptr) return;
  child->parent_ = this;
  if (!dim_names_.empty()) child->inherit_names(dim_names_);
}

void PlainStorage::inherit_names(const DimNames& front) {
  if (dim_names_.size() >= front.size() && std::equal(front.begin(), front.end(), dim_names_.begin())) return;
  dim_names_ = replace_front(std::move(dim_names_), batch_.size(), front);
  for (const Entry& entry : entries_) adopt(entry.value);
}

void PlainStorage::give_to_tree() {
  locked_ = in_tree_ = true;
  for (const Entry& entry : entries_) {
    if (PlainStorage* child = plain_child(entry.value)) child->give_to_tree();
  }
}

std::vector<std::string> PlainStorage::names() const {
  std::vector<std::string> names;
  names.reserve(entries_.size());
  for (const Entry& entry : entries_) names.push_back(entry.name);
  return names;
}

StoragePtr PlainStorage::child(const std::string& name) const {
  const Value* value = find(name);
  return value != nullptr ? Access::nested(*value) : nullptr;
}

at::Tensor PlainStorage::read(const std::string& name) const {
  const Value* value = find(name);
  return value != nullptr ? Access::tensor(*value) : at::Tensor();
}

std::optional<LeafInfo> PlainStorage::describe(const std::string& name) const {
  const Value* value = find(name);
  if (value == nullptr || !value->is_leaf()) return std::nullopt;
  const at::Tensor& leaf = Access::tensor(*value);
  return LeafInfo{replace_prefix(leaf.sizes(), batch_.size(), {}), leaf.scalar_type(), leaf.device()};
}

std::size_t PlainStorage::height() const {
  std::size_t below = 0;
  for (const Entry& entry : entries_) {
    if (const PlainStorage* child = plain_child(entry.value)) below = std::max(below, child->height());
  }
  return below + 1;
}

void PlainStorage::for_each(Visitor visit) const {
  for (const Entry& entry : entries_) visit(entry.name, entry.value);
}

const Value& PlainStorage::append(std::string name, Value value) {
  adopt(value);
  return entries_[entries_.append(std::move(name), std::move(value))];
}

void PlainStorage::fill_like(const PlainStorage& source, c10::function_ref<Value(const Value&)> function) {
  entries_.fill_like(source.entries_, [&](const Value& value) {
    Value result = function(value);
    adopt(result);
    return result;
  });
}

void PlainStorage::put(const Context& context, const std::string& name, Value value) {
  check_unlocked(context, name);
  if (const PlainStorage* child = plain_child(value)) {
    std::size_t nesting = child->height();
    for (const PlainStorage* level = this; level != nullptr; level = level->parent_) ++nesting;
    if (nesting > kMaxNesting) fail<KeyError>(context.at(name), " would nest more than ", kMaxNesting, " levels deep");
  }
  if (device_) value = moved_to(context, name, *device_, std::move(value));
  if (const std::size_t place = entries_.place_of(name); place != EntryTable::kMissing) {
    replace(place, std::move(value));
  } else {
    append(name, std::move(value));
  }
}

void PlainStorage::bind(Transaction& tx, const std::string& name, Value value) {
  const std::size_t place = entries_.place_of(name);
  std::optional<Value> old = place != EntryTable::kMissing ? std::optional(entries_[place]) : std::nullopt;
  put(tx, name, std::move(value));
  if (old) {
    tx.on_rollback([self = shared_from_this(), place, old = std::move(*old)] { self->replace(place, old); });
  } else {
    tx.on_rollback([self = shared_from_this(), added = plain_child(*find(name))] {
      if (added != nullptr) added->parent_ = nullptr;
      self->entries_.pop_back();
    });
  }
}

Value PlainStorage::remove(Transaction& tx, const std::string& name) {
  check_unlocked(tx, name);
  const std::size_t place = entries_.place_of(name);
  const Entry entry = entries_.take(place);
  if (PlainStorage* child = plain_child(entry.value)) child->parent_ = nullptr;
  tx.on_rollback([self = shared_from_this(), place, entry] {
    if (PlainStorage* child = plain_child(entry.value)) child->parent_ = self.get();
    self->entries_.restore(place, entry);
  });
  // Undoing relies on places, so they stay until nothing can be undone.
  if (entries_.is_mostly_holes()) tx.after_commit([self = shared_from_this()] { self->entries_.compact(); });
  return entry.value;
}

void PlainStorage::rename(Transaction& tx, const std::string& from, const std::string& to) {
  check_unlocked(tx, from);
  const std::size_t place = entries_.place_of(from);
  entries_.rename(place, to);
  tx.on_rollback([self = shared_from_this(), place, from] { self->entries_.rename(place, from); });
}

void PlainStorage::take_leaves(const PlainStorage& moved) {
  set_batch(moved.batch());
  for (const auto& [name, value] : moved.entries_) {
    Value& own = entries_[entries_.place_of(name)];
    if (value.is_leaf()) {
      own = value;
    } else {
      plain_child(own)->take_leaves(*plain_child(value));
    }
  }
}

void PlainStorage::write(Transaction& tx, const std::string& name, const BatchIndex& index, const Payload& payload) {
  const bool detach = in_tree_ && payload.tensor.defined() && payload.tensor.requires_grad();
  tx.write(name, Access::tensor(*find(name)), index, detach ? Payload{payload.tensor.detach()} : payload);
}

void PlainStorage::collect_owners(Transaction& /*tx*/, std::vector<PlainPtr>& owners) {
  owners.push_back(shared_from_this());
}

void PlainStorage::check_unlocked(const Context& context, const std::string& name) const {
  if (!locked_) return;
  fail<LockedError>(context.at(name), in_tree_ ? " cannot be added or removed: the keys of a tree's nodes are fixed"
                                               : " cannot be bound or removed, as the tensordict is locked; write in "
                                                 "place with set_, or call unlock_");
}

void PlainStorage::replace(std::size_t place, Value value) {
  if (PlainStorage* child = plain_child(entries_[place])) child->parent_ = nullptr;
  adopt(value);
  entries_[place] = std::move(value);
}

Value PlainStorage::moved_to(const Context& context, const std::string& name, at::Device device, Value value) {
  PlainStorage* level = plain_child(value);
  if (level == nullptr) return move_leaf(context, name, Access::tensor(value), device);
  level->set_device(device);
  for (const Entry& entry : level->entries_) {
    level->entries_[level->entries_.place_of(entry)] = moved_to(context, name, device, entry.value);
  }
  return value;
}

}  // namespace tensordict::detail
