#pragma once

#include <tensordict/core/storage/entry_table.h>
#include <tensordict/core/storage/storage.h>

namespace tensordict::detail {

class Context;

/// The kind that holds tensors. Its children are Plain too, and it is their only parent.
class PlainStorage final : public Storage, public std::enable_shared_from_this<PlainStorage> {
 public:
  PlainStorage(at::IntArrayRef batch, std::optional<at::Device> device)
      : Storage(Kind::Plain, batch), device_(device) {}
  ~PlainStorage() override;

  std::optional<at::Device> device() const override { return device_; }
  bool is_locked() const override { return locked_; }
  void set_locked(bool locked, bool dry_run) override;
  DimNames dim_names() const override { return dim_names_; }
  void set_dim_names(Transaction& tx, const DimNames& names) override;
  std::vector<std::string> names() const override;
  StoragePtr child(const std::string& name) const override;
  at::Tensor read(const std::string& name) const override;
  std::optional<LeafInfo> describe(const std::string& name) const override;
  void bind(Transaction& tx, const std::string& name, Value value) override;
  void write(Transaction& tx, const std::string& name, const BatchIndex& index, const Payload& payload) override;
  void collect_owners(Transaction& tx, std::vector<PlainPtr>& owners) override;
  bool shares_memory() const override { return true; }
  void for_each(Visitor visit) const override;

  const EntryTable& entries() const { return entries_; }
  const Value* find(const std::string& name) const {
    const std::size_t place = entries_.place_of(name);
    return place != EntryTable::kMissing ? &entries_[place] : nullptr;
  }
  /// The entry that the names of `key` lead to, starting with the one at `from`; or null.
  const Value* find_nested(const Key& key, std::size_t from = 0) const {
    const PlainStorage* level = this;
    const Value* value = nullptr;
    for (std::size_t i = from; i < key.size(); ++i) {
      value = level != nullptr ? level->find(key[i]) : nullptr;
      if (value == nullptr) return nullptr;
      level = static_cast<const PlainStorage*>(Access::nested(*value).get());
    }
    return value;
  }
  /// The number of levels, this one included.
  std::size_t height() const;

  void reserve(std::size_t count) { entries_.reserve(count); }
  /// Adds an entry whose name is new and whose shape and device fit. For building results.
  const Value& append(std::string name, Value value);
  /// Gives an empty level the names of `source`, with `function` of each of its values.
  void fill_like(const PlainStorage& source, c10::function_ref<Value(const Value&)> function);
  /// `bind` for an operation that makes one change, and so has nothing to undo.
  void put(const Context& context, const std::string& name, Value value);
  /// Removes an entry that exists, and returns it.
  Value remove(Transaction& tx, const std::string& name);
  /// Renames an entry in its place, to a name that is not taken.
  void rename(Transaction& tx, const std::string& from, const std::string& to);
  /// Takes the batch sizes and the leaves of `moved`, which has the same keys, whether or not they are locked.
  /// The levels themselves stay, since handles refer to them.
  void take_leaves(const PlainStorage& moved);

  /// Gives one of its own entries another leaf, locked or not.
  void replace_leaf(const Entry& entry, at::Tensor leaf) { replace(entries_.place_of(entry), std::move(leaf)); }

  const PlainStorage* parent() const { return parent_; }
  void set_batch(at::IntArrayRef batch) {
    batch_ = Shape(batch.begin(), batch.end());
    dim_names_ = resize_names(std::move(dim_names_), batch_.size());
  }
  /// Gives a level without entries the names of `source`, whose first `dims` dimensions have become `batch`.
  /// Without `origins`, those keep their names if their sizes are unchanged.
  void carry_names_of(const Storage& source, std::size_t dims, at::IntArrayRef batch, FindOrigins origins) {
    if (source.kind() != Kind::Plain || !static_cast<const PlainStorage&>(source).dim_names_.empty()) {
      take_names(source, dims, batch, origins);
    }
  }
  void set_device(std::optional<at::Device> device) { device_ = device; }

  /// Makes this the rows of a tree: it is locked for good, and writes store detached values.
  void give_to_tree();
  bool belongs_to_tree() const { return in_tree_; }

 private:
  void check_unlocked(const Context& context, const std::string& name) const;
  void replace(std::size_t place, Value value);
  /// A nested value is the caller's own, so it is moved in place.
  static Value moved_to(const Context& context, const std::string& name, at::Device device, Value value);
  void lock_all(bool locked);
  void take_names(const Storage& source, std::size_t dims, at::IntArrayRef batch, FindOrigins origins);
  /// Becomes the parent of a nested value, which takes the names of the dimensions that they share.
  void adopt(const Value& value);
  void inherit_names(const DimNames& front);

  EntryTable entries_;
  std::optional<at::Device> device_;
  DimNames dim_names_;
  PlainStorage* parent_ = nullptr;
  bool locked_ = false;
  bool in_tree_ = false;
};

inline PlainPtr make_plain(at::IntArrayRef batch, std::optional<at::Device> device = std::nullopt) {
  return std::make_shared<PlainStorage>(batch, device);
}

/// An empty level with the batch size, names and device of `source`.
inline PlainPtr make_plain_like(const Storage& source) {
  PlainPtr level = make_plain(source.batch(), source.device());
  level->carry_names_of(source, 0, {}, nullptr);
  return level;
}

inline PlainStorage* as_plain(Storage& storage) {
  return storage.kind() == Kind::Plain ? static_cast<PlainStorage*>(&storage) : nullptr;
}

/// `leaf.to(device)` for the entry `name`. Texts stay. Throws TypeError if it has no values to move.
at::Tensor move_leaf(const Context& context, const std::string& name, const at::Tensor& leaf, at::Device device,
                     bool non_blocking = false);

/// The nested tensordict in an entry of a Plain one; null for a leaf.
inline PlainStorage* plain_child(const Value& value) { return static_cast<PlainStorage*>(Access::nested(value).get()); }

}  // namespace tensordict::detail
