#include <tensordict/core/storage/plain.h>
#include <tensordict/core/storage/transaction.h>

namespace tensordict::detail {
namespace {

std::size_t height_of(const PlainStorage& level) {
  std::size_t below = 0;
  for (const auto& entry : level.entries()) {
    if (const PlainStorage* child = plain_child(entry.value)) below = std::max(below, height_of(*child));
  }
  return below + 1;
}

/// A nested value is the caller's own, so it is moved in place.
Value moved_to(const Context& context, const std::string& name, at::Device device, Value value) {
  PlainStorage* level = plain_child(value);
  if (level == nullptr) {
    if (value.tensor().is_meta() && !device.is_meta()) {
      fail<TypeError>(context.at(name), " is on the meta device, and has no values to move to ", device);
    }
    return value.tensor().to(device);
  }
  level->set_device(device);
  for (const auto& entry : level->entries()) {
    const Value moved = moved_to(context, name, device, entry.value);
    if (moved.is_tensor()) level->relocate(entry.name, moved.tensor());
  }
  return value;
}

}  // namespace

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
  if (value == nullptr || !value->is_tensor()) return std::nullopt;
  const at::Tensor& leaf = Access::tensor(*value);
  return LeafInfo{replace_prefix(leaf.sizes(), batch_.size(), {}), leaf.scalar_type(), leaf.device()};
}

const Value* PlainStorage::find_nested(const Key& key) const {
  const PlainStorage* level = this;
  const Value* value = nullptr;
  for (const std::string& name : key) {
    value = level != nullptr ? level->find(name) : nullptr;
    if (value == nullptr) return nullptr;
    level = plain_child(*value);
  }
  return value;
}

void PlainStorage::for_each(Visitor visit) const {
  for (const Entry& entry : entries_) visit(entry.name, entry.value);
}

void PlainStorage::append(std::string name, Value value) {
  if (PlainStorage* child = plain_child(value)) child->parent_ = this;
  entries_.push_back({std::move(name), std::move(value)});
  if (places_ || entries_.size() > kScanned) renumber(entries_.size() - 1);
}

void PlainStorage::put(const Context& context, const std::string& name, Value value) {
  check_unlocked(context, name);
  if (const PlainStorage* child = plain_child(value)) {
    std::size_t nesting = height_of(*child);
    for (const PlainStorage* level = this; level != nullptr; level = level->parent_) ++nesting;
    if (nesting > kMaxNesting) fail<KeyError>(context.at(name), " would nest more than ", kMaxNesting, " levels deep");
  }
  if (device_) value = moved_to(context, name, *device_, std::move(value));
  if (const std::size_t place = place_of(name); place < entries_.size()) {
    replace(place, std::move(value));
  } else {
    append(name, std::move(value));
  }
}

void PlainStorage::bind(Transaction& tx, const std::string& name, Value value) {
  const std::size_t place = place_of(name);
  std::optional<Value> old = place < entries_.size() ? std::optional(entries_[place].value) : std::nullopt;
  put(tx, name, std::move(value));
  tx.on_rollback([self = shared_from_this(), place, old = std::move(old)] {
    if (old) {
      self->replace(place, *old);
    } else {
      self->take(place);
    }
  });
}

Value PlainStorage::remove(Transaction& tx, const std::string& name) {
  check_unlocked(tx, name);
  const std::size_t place = place_of(name);
  const Entry entry = take(place);
  tx.on_rollback([self = shared_from_this(), place, entry] { self->insert(place, entry); });
  return entry.value;
}

void PlainStorage::rename(Transaction& tx, const std::string& from, const std::string& to) {
  const std::size_t place = place_of(from);
  insert(place, {to, remove(tx, from)});
  tx.on_rollback([self = shared_from_this(), place] { self->take(place); });
}

void PlainStorage::write(Transaction& tx, const std::string& name, const BatchIndex& index, const Payload& payload) {
  const bool detach = in_tree_ && payload.tensor.defined() && payload.tensor.requires_grad();
  tx.write(name, find(name)->tensor(), index, detach ? Payload{payload.tensor.detach()} : payload);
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
  if (PlainStorage* child = plain_child(entries_[place].value)) child->parent_ = nullptr;
  if (PlainStorage* child = plain_child(value)) child->parent_ = this;
  entries_[place].value = std::move(value);
}

void PlainStorage::insert(std::size_t place, Entry entry) {
  if (PlainStorage* child = plain_child(entry.value)) child->parent_ = this;
  entries_.insert(entries_.begin() + static_cast<std::ptrdiff_t>(place), std::move(entry));
  renumber(place);
}

PlainStorage::Entry PlainStorage::take(std::size_t place) {
  Entry entry = std::move(entries_[place]);
  entries_.erase(entries_.begin() + static_cast<std::ptrdiff_t>(place));
  if (PlainStorage* child = plain_child(entry.value)) child->parent_ = nullptr;
  if (places_) places_->erase(entry.name);
  renumber(place);
  return entry;
}

void PlainStorage::renumber(std::size_t from) {
  if (!places_) {
    if (entries_.size() <= kScanned) return;
    places_ = std::make_unique<std::unordered_map<std::string, std::size_t>>();
    from = 0;
  }
  for (std::size_t place = from; place < entries_.size(); ++place) (*places_)[entries_[place].name] = place;
}

}  // namespace tensordict::detail
