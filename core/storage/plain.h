#pragma once

#include <tensordict/core/storage/storage.h>

#include <unordered_map>

namespace tensordict::detail {

class Context;

/// The kind that holds tensors. Its children are Plain too, and it is their only parent.
class PlainStorage final : public Storage, public std::enable_shared_from_this<PlainStorage> {
 public:
  struct Entry {
    std::string name;
    Value value;
  };

  PlainStorage(at::IntArrayRef batch, std::optional<at::Device> device)
      : Storage(Kind::Plain, batch), device_(device) {}
  ~PlainStorage() override;

  std::optional<at::Device> device() const override { return device_; }
  bool is_locked() const override { return locked_; }
  void set_locked(bool locked, bool dry_run) override;
  std::vector<std::string> names() const override;
  StoragePtr child(const std::string& name) const override;
  at::Tensor read(const std::string& name) const override;
  std::optional<LeafInfo> describe(const std::string& name) const override;
  void bind(Transaction& tx, const std::string& name, Value value) override;
  void write(Transaction& tx, const std::string& name, const BatchIndex& index, const Payload& payload) override;
  void collect_owners(Transaction& tx, std::vector<PlainPtr>& owners) override;
  bool shares_memory() const override { return true; }
  void for_each(Visitor visit) const override;

  const std::vector<Entry>& entries() const { return entries_; }
  const Value* find(const std::string& name) const {
    const std::size_t place = place_of(name);
    return place < entries_.size() ? &entries_[place].value : nullptr;
  }
  /// The entry at a key, or null.
  const Value* find_nested(const Key& key) const;

  void reserve(std::size_t count) { entries_.reserve(count); }
  /// Adds an entry whose name is new and whose shape and device fit. For building results.
  void append(std::string name, Value value);
  /// `bind` for an operation that makes one change, and so has nothing to undo.
  void put(const Context& context, const std::string& name, Value value);
  /// Removes an entry that exists, and returns it.
  Value remove(Transaction& tx, const std::string& name);
  /// Renames an entry in its place, to a name that is not taken.
  void rename(Transaction& tx, const std::string& from, const std::string& to);
  /// Swaps a leaf for its moved copy, whether or not the keys are locked.
  void relocate(const std::string& name, at::Tensor leaf) { entries_[place_of(name)].value = std::move(leaf); }

  const PlainStorage* parent() const { return parent_; }
  void set_batch(at::IntArrayRef batch) { batch_ = Shape(batch.begin(), batch.end()); }
  void set_device(std::optional<at::Device> device) { device_ = device; }

  /// Makes this the rows of a tree: it is locked for good, and writes store detached values.
  void give_to_tree();
  bool belongs_to_tree() const { return in_tree_; }

 private:
  static constexpr std::size_t kScanned = 16;

  std::size_t place_of(const std::string& name) const {
    if (places_) {
      const auto found = places_->find(name);
      return found != places_->end() ? found->second : entries_.size();
    }
    std::size_t place = 0;
    while (place < entries_.size() && !same_name(entries_[place].name, name)) ++place;
    return place;
  }
  // Most names that differ do so in length or in their first letter, which saves a call to memcmp.
  static bool same_name(const std::string& a, const std::string& b) {
    return a.size() == b.size() && a[0] == b[0] && a == b;
  }

  void check_unlocked(const Context& context, const std::string& name) const;
  void replace(std::size_t place, Value value);
  void insert(std::size_t place, Entry entry);
  Entry take(std::size_t place);
  void renumber(std::size_t from);
  void lock_all(bool locked);

  std::vector<Entry> entries_;
  std::unique_ptr<std::unordered_map<std::string, std::size_t>> places_;  // only past kScanned entries
  std::optional<at::Device> device_;
  PlainStorage* parent_ = nullptr;
  bool locked_ = false;
  bool in_tree_ = false;
};

inline PlainPtr make_plain(at::IntArrayRef batch, std::optional<at::Device> device = std::nullopt) {
  return std::make_shared<PlainStorage>(batch, device);
}

inline PlainStorage* as_plain(Storage& storage) {
  return storage.kind() == Kind::Plain ? static_cast<PlainStorage*>(&storage) : nullptr;
}

/// The nested tensordict in an entry of a Plain one; null for a leaf.
inline PlainStorage* plain_child(const Value& value) { return static_cast<PlainStorage*>(Access::nested(value).get()); }

}  // namespace tensordict::detail
