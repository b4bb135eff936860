#pragma once

#include <tensordict/core/index/text_leaf.h>
#include <tensordict/core/storage/dim_names.h>
#include <tensordict/core/support/shape.h>
#include <tensordict/core/tensordict.h>

#include <c10/util/FunctionRef.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace tensordict::detail {

class BatchIndex;
class PlainStorage;
class SavedFile;
class Transaction;
using StoragePtr = std::shared_ptr<Storage>;
using PlainPtr = std::shared_ptr<PlainStorage>;

/// How deep tensordicts may nest. Operations recurse on this depth.
constexpr std::size_t kMaxNesting = 100;

/// What can be said of a leaf without reading it.
struct LeafInfo {
  Shape features;  // -1 where the members of a lazy stack differ
  at::ScalarType dtype;
  at::Device device;
  bool alike = true;  // false if those members differ in any of these

  bool operator==(const LeafInfo&) const = default;
};

/// What an in-place write stores: a tensor, or one number everywhere.
struct Payload {
  at::Tensor tensor;
  std::optional<at::Scalar> number{};
};

/// One level of a tensordict. Every operation is written once over the primitives here.
/// Callers check shapes against `batch()`; a primitive checks what only the kind can know.
class Storage {
 public:
  Storage(Kind kind, at::IntArrayRef batch) : batch_(batch.begin(), batch.end()), kind_(kind) {}
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;
  virtual ~Storage() = default;

  Kind kind() const { return kind_; }
  at::IntArrayRef batch() const { return batch_; }
  virtual std::optional<at::Device> device() const = 0;
  virtual bool is_locked() const = 0;
  /// A dry run only checks that the change is possible.
  virtual void set_locked(bool locked, bool dry_run) = 0;
  virtual DimNames dim_names() const = 0;
  /// Also renames these dimensions in the levels below. Throws ShapeError if one has such a name for another dimension.
  virtual void set_dim_names(Transaction& tx, const DimNames& names) = 0;

  // Reading. `child`, `read` and `describe` return nothing if `name` is missing or of the other sort.
  virtual std::vector<std::string> names() const = 0;
  virtual StoragePtr child(const std::string& name) const = 0;
  virtual at::Tensor read(const std::string& name) const = 0;
  virtual std::optional<LeafInfo> describe(const std::string& name) const = 0;

  // Writing. Nothing is final before `tx` commits.
  /// Sets an entry. A nested value is a Plain tensordict that nobody else holds.
  virtual void bind(Transaction& tx, const std::string& name, Value value) = 0;
  /// Writes into an existing leaf. `index` covers leading batch dimensions and outlives `tx`.
  virtual void write(Transaction& tx, const std::string& name, const BatchIndex& index, const Payload& payload) = 0;
  /// Adds the Plain levels that hold this level's entries, for operations that remove or move whole entries.
  virtual void collect_owners(Transaction& tx, std::vector<PlainPtr>& owners) = 0;

  // For the kinds that stand on other tensordicts. See uneven.h and saved_file.h.
  /// Whether this shows members of a lazy stack that differ in their keys, shapes, dtypes or devices, at any depth.
  virtual bool members_differ() const { return false; }
  /// For a Sub or a View of such a stack: the same elements, tied to their members and stacked anew. Otherwise null.
  virtual StoragePtr regrouped() const { return nullptr; }
  /// Adds the files that a write may reach.
  virtual void collect_files(std::vector<std::shared_ptr<SavedFile>>& /*files*/) const {}

  // A kind overrides these only for identity or for speed.
  /// Throws if a lazy kind's source has changed under it.
  virtual void check() const {}
  /// Whether `read` gives the stored memory rather than a copy.
  virtual bool shares_memory() const { return false; }
  using Visitor = c10::function_ref<void(const std::string&, const Value&)>;
  /// Visits every entry in order. The visitor must not change the structure.
  virtual void for_each(Visitor visit) const;
  virtual StoragePtr index(const BatchIndex& index) const;
  virtual StoragePtr clone() const;

 protected:
  Shape batch_;

 private:
  Kind kind_;
};

/// The library's way into its handles.
struct Access {
  static const StoragePtr& storage(const TensorDict& td) { return td.storage_; }
  static const StoragePtr& nested(const Value& value) { return value.nested_; }
  static const at::Tensor& tensor(const Value& value) { return value.tensor_; }
  static const std::optional<Value>& value(const Broadcastable& side) { return side.value_; }
  static const at::Scalar& number(const Broadcastable& side) { return side.number_; }
  static TensorDict wrap(StoragePtr storage) { return TensorDict(std::move(storage)); }
};

inline Storage& storage_of(const TensorDict& td) { return *Access::storage(td); }
inline TensorDict wrap(StoragePtr storage) { return Access::wrap(std::move(storage)); }

std::string_view kind_name(Kind kind);

}  // namespace tensordict::detail
