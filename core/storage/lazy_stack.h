#pragma once

#include <tensordict/core/storage/storage.h>

namespace tensordict::detail {

/// Members with one batch size, stacked along `dim` whenever an entry is read.
class LazyStackStorage final : public Storage, public std::enable_shared_from_this<LazyStackStorage> {
 public:
  /// `prefix` is the path of a nested level, "next.", for error messages.
  LazyStackStorage(std::vector<StoragePtr> members, int64_t dim, std::string dim_name = {}, std::string prefix = {});

  const std::vector<StoragePtr>& members() const { return members_; }
  int64_t stack_dim() const { return dim_; }
  const std::string& stack_dim_name() const { return dim_name_; }
  void set_stack_dim_name(std::string name) { dim_name_ = std::move(name); }

  std::optional<at::Device> device() const override { return members_[0]->device(); }
  bool is_locked() const override;
  void set_locked(bool locked, bool dry_run) override;
  /// A dimension that the members name differently has no name.
  DimNames dim_names() const override;
  void set_dim_names(Transaction& tx, const DimNames& names) override;
  std::vector<std::string> names() const override;
  StoragePtr child(const std::string& name) const override;
  at::Tensor read(const std::string& name) const override;
  std::optional<LeafInfo> describe(const std::string& name) const override;
  void bind(Transaction& tx, const std::string& name, Value value) override;
  void write(Transaction& tx, const std::string& name, const BatchIndex& index, const Payload& payload) override;
  void collect_owners(Transaction& tx, std::vector<PlainPtr>& owners) override;
  bool members_differ() const override;
  void collect_files(std::vector<std::shared_ptr<SavedFile>>& files) const override;
  void check() const override;
  void for_each(Visitor visit) const override;
  StoragePtr index(const BatchIndex& index) const override;
  StoragePtr clone() const override;

 private:
  /// Throws if the member's batch size has changed.
  const StoragePtr& member(std::size_t position) const;

  std::vector<StoragePtr> members_;
  int64_t dim_;
  std::string dim_name_;
  Shape member_batch_;
  std::string prefix_;
};

inline const LazyStackStorage* as_lazy_stack(const Storage& storage) {
  return storage.kind() == Kind::LazyStack ? static_cast<const LazyStackStorage*>(&storage) : nullptr;
}

}  // namespace tensordict::detail
