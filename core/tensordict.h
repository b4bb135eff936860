#pragma once

#include <tensordict/core/error.h>
#include <tensordict/core/key.h>
#include <tensordict/core/texts.h>

#include <ATen/TensorIndexing.h>
#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <iosfwd>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

namespace tensordict {

class Broadcastable;
class TensorDict;
class Value;
struct Item;

namespace detail {
class Storage;
class EntryProxy;
class RowsProxy;
struct Access;
}  // namespace detail

/// Where a tensordict keeps its entries. Every operation works on every kind. One that is said to give a Plain
/// tensordict gives a lazy stack where members differ; only `contiguous` and `to_tensordict` then throw.
enum class Kind : std::uint8_t {
  Plain,      ///< Holds tensors.
  LazyStack,  ///< Stacks its members on demand; made by `lazy_stack`.
  Sub,        ///< Some rows of a parent; made by `sub`.
  View,       ///< A source under another batch shape; made by `view`, `permute` and the like.
  Saved,      ///< A file; made by `to_saved`.
};

/// Which entries `keys`, `values` and `items` list.
enum class Scope : std::uint8_t {
  Top,      ///< The entries of the top level.
  Leaves,   ///< Every tensor and all texts, at any depth.
  Tensors,  ///< The same without the texts.
};

/// An index of the batch, as `Tensor::index` takes it: integers, `Slice`, `Ellipsis`, `None`, tensors and masks.
using Index = c10::ArrayRef<at::indexing::TensorIndex>;

/// The operators of a tensordict and of its rows, `td[0]`. They act on each leaf as they do on a tensor, and give a
/// Plain tensordict. They are found only through such an argument, so that `td["a"] * 2` stays a tensor.
class TensorDictOperators {
 public:
  friend TensorDict operator+(const Broadcastable& a, const Broadcastable& b);
  friend TensorDict operator-(const Broadcastable& a, const Broadcastable& b);
  friend TensorDict operator*(const Broadcastable& a, const Broadcastable& b);
  friend TensorDict operator/(const Broadcastable& a, const Broadcastable& b);
  friend TensorDict operator-(const Broadcastable& a);
};

/// An ordered map from keys to tensors and nested tensordicts that share their leading dimensions, the batch size.
///
/// This is a cheap handle, like `Tensor`: a copy shares everything and `clone` copies. An index or a shape operation
/// does to the batch what it does to a tensor of the batch's shape. An operation that throws has changed nothing.
class TensorDict : public TensorDictOperators {
 public:
  /// Shares the tensors of `items`, each of which must start with `batch_size`. With a `device`, every entry is
  /// moved there, now and whenever one is set.
  TensorDict(c10::ArrayRef<Item> items, at::IntArrayRef batch_size, std::optional<at::Device> device = std::nullopt);

  TensorDict(const TensorDict&) = default;
  TensorDict(TensorDict&&) noexcept = default;
  /// Rebinds the handle. Assigning to a temporary would write nothing, so it does not compile.
  TensorDict& operator=(const TensorDict&) & = default;
  TensorDict& operator=(TensorDict&&) & noexcept = default;
  ~TensorDict() = default;

  Kind kind() const;
  /// Valid until this tensordict is destroyed or its batch size is set.
  at::IntArrayRef batch_size() const;
  /// The number of batch dimensions.
  int64_t dim() const { return static_cast<int64_t>(batch_size().size()); }
  /// The length of one batch dimension.
  int64_t size(int64_t dim) const;
  /// The product of the batch size.
  int64_t numel() const;
  std::optional<at::Device> device() const;
  /// Whether both handles refer to one tensordict.
  bool is_same(const TensorDict& other) const { return storage_ == other.storage_; }

  // Dimension names. Operations carry them to their results.

  /// The name of each batch dimension; empty for one that has none.
  std::vector<std::string> names() const;
  bool has_names() const;
  /// Names the batch dimensions, in nested tensordicts too: one name each, all different or empty. `{}` removes them.
  TensorDict& set_names(const std::vector<std::string>& names);
  /// The position of the batch dimension called `name`. Throws IndexError if there is none.
  int64_t dim(std::string_view name) const;

  // Keys

  /// The tensor at `key`. Throws KeyError if it is missing and TypeError if it is a nested tensordict or texts.
  at::Tensor get(const Key& key) const;
  /// The tensor at `key`, or `fallback` if there is no such entry.
  at::Tensor get(const Key& key, const at::Tensor& fallback) const;
  /// The tensor at `key` in each member of a lazy stack, where shapes may differ; for any other kind, in each row.
  std::vector<at::Tensor> get_list(const Key& key) const;
  /// As `get`, but tensors whose shapes differ among the members of a lazy stack are padded at their ends with `value`.
  at::Tensor get_padded(const Key& key, const at::Scalar& value = 0) const;
  /// Copies of the texts at `key`, in row-major order. Throws TypeError for another sort of entry.
  std::vector<std::string> get_texts(const Key& key) const;
  /// The live nested tensordict at `key`: changing it changes this one.
  TensorDict get_tensordict(const Key& key) const;
  bool contains(const Key& key) const;
  Keys keys(Scope scope = Scope::Top) const;
  std::vector<Value> values(Scope scope = Scope::Top) const;
  std::vector<Item> items(Scope scope = Scope::Top) const;
  /// A struct with `TENSORDICT_FIELDS`, from fields.h, that shares the tensors. Only an optional member may be missing.
  template <class T>
  T as() const;

  /// Binds `key` to a tensor, which is shared, or to a copy of a tensordict's structure. Makes missing levels.
  TensorDict& set(const Key& key, const Value& value);
  /// Sets `key` to `value` unless there is such an entry, and returns the tensor at `key`.
  at::Tensor set_default(const Key& key, const at::Tensor& value);
  /// Copies `value` into the existing entry, which has the same dtype and feature shape. The batch broadcasts.
  TensorDict& set_(const Key& key, const Value& value);
  /// As `set_`, into the rows at `index`.
  TensorDict& set_at_(const Key& key, const Value& value, Index index);
  /// Sets every entry of `other`, merging nested tensordicts.
  TensorDict& update(const TensorDict& other);
  /// Copies every entry of `other` into the existing entry of the same key.
  TensorDict& update_(const TensorDict& other);
  /// As `update` and `update_`, with only those entries of `other` that are at or below one of `keys`.
  TensorDict& update(const TensorDict& other, const Keys& keys);
  TensorDict& update_(const TensorDict& other, const Keys& keys);
  /// Removes an entry. Throws KeyError if it is missing.
  TensorDict& erase(const Key& key);
  /// Removes a tensor and returns it.
  at::Tensor pop(const Key& key);
  /// Moves an entry to a key that is not taken.
  TensorDict& rename_key(const Key& from, const Key& to);

  /// A Plain tensordict that shares the chosen entries. A missing key throws.
  TensorDict select(const Keys& keys) const;
  /// Unless `strict`, a missing key is ignored.
  TensorDict select(const Keys& keys, bool strict) const;
  /// A Plain tensordict that shares all other entries. A missing key is ignored.
  TensorDict exclude(const Keys& keys) const;
  /// Shares every leaf under one name, its path joined by `separator`. Throws KeyError if two names collide.
  TensorDict flatten_keys(const std::string& separator = ".") const;
  /// Shares every entry under its name split at `separator`. Throws KeyError if two keys collide.
  TensorDict unflatten_keys(const std::string& separator = ".") const;
  /// A Plain tensordict with its own structure and the same tensors.
  TensorDict copy() const;
  /// A Plain tensordict with the same batch size and device, and no entries.
  TensorDict empty() const;
  /// Whether there is no tensor at any depth.
  bool is_empty() const;

  /// Fixes the keys at every depth: only in-place writes remain possible.
  TensorDict& lock_();
  /// Throws LockedError on a child of a locked parent.
  TensorDict& unlock_();
  bool is_locked() const;

  // The batch

  /// Changes how many leading dimensions count as batch, on a Plain tensordict. No tensor changes.
  TensorDict& set_batch_size(at::IntArrayRef batch_size);
  /// The rows at `index`. Integers and slices share memory; tensors and masks copy.
  TensorDict index(Index index) const;
  /// Copies the entries of `value`, whose batch broadcasts, into the rows at `index`. A tensordict without
  /// entries takes its keys from its first such write, filled with zeros elsewhere.
  TensorDict& index_put_(Index index, const TensorDict& value);
  /// The rows at `index`, of any sort, as a tensordict that reads from and writes to this one.
  TensorDict sub(Index index) const;

  /// `td[key]` and `td[rows]` can be read or assigned to, but not kept: name the type rather than use `auto`.
  detail::EntryProxy operator[](Key key) const;
  detail::RowsProxy operator[](int64_t row) const;
  detail::RowsProxy operator[](const at::indexing::Slice& rows) const;
  detail::RowsProxy operator[](const at::Tensor& rows) const;

  /// Copies the rows where `mask` is true. The result has one batch dimension. Here and in the next three, a mask with
  /// fewer dimensions lines up with the first ones or the last, whichever it fits; if it fits both, that is IndexError.
  TensorDict masked_select(const at::Tensor& mask) const;
  /// Fills the rows where `mask` is true. Throws TypeError if a leaf's dtype cannot hold `value`.
  TensorDict& masked_fill_(const at::Tensor& mask, const at::Scalar& value);
  /// Takes this tensordict's rows where `condition` is true, and `other`'s elsewhere.
  TensorDict where(const at::Tensor& condition, const TensorDict& other) const;
  TensorDict where(const at::Tensor& condition, const at::Scalar& other) const;
  /// `Tensor::gather` on the batch; the result's batch size is `index`'s shape.
  TensorDict gather(int64_t dim, const at::Tensor& index) const;
  /// Fills every leaf, or those at and below `key`. Throws TypeError if a leaf's dtype cannot hold `value`.
  TensorDict& fill_(const at::Scalar& value);
  TensorDict& fill_(const Key& key, const at::Scalar& value);
  TensorDict& zero_() { return fill_(0); }

  // Shapes. The first six give a View, which writes through; its inverse gives this tensordict itself.

  /// Throws ShapeError if a leaf's strides do not allow it.
  TensorDict view(at::IntArrayRef batch_size) const;
  TensorDict permute(at::IntArrayRef dims) const;
  TensorDict transpose(int64_t dim0, int64_t dim1) const;
  TensorDict squeeze() const;
  TensorDict squeeze(int64_t dim) const;
  TensorDict unsqueeze(int64_t dim) const;
  /// Shares memory where the strides allow it, and copies otherwise. So do `flatten` and `unflatten`.
  TensorDict reshape(at::IntArrayRef batch_size) const;
  TensorDict flatten(int64_t start_dim = 0, int64_t end_dim = -1) const;
  TensorDict unflatten(int64_t dim, at::IntArrayRef sizes) const;
  TensorDict expand(at::IntArrayRef batch_size) const;
  /// Copies each row `repeats` times, or as often as its element of `repeats` says. Without `dim`, flattens first.
  TensorDict repeat_interleave(int64_t repeats, std::optional<int64_t> dim = std::nullopt) const;
  TensorDict repeat_interleave(const at::Tensor& repeats, std::optional<int64_t> dim = std::nullopt) const;
  /// These four give what `index` gives for each piece.
  std::vector<TensorDict> unbind(int64_t dim = 0) const;
  std::vector<TensorDict> split(int64_t size, int64_t dim = 0) const;
  std::vector<TensorDict> split(at::IntArrayRef sizes, int64_t dim = 0) const;
  std::vector<TensorDict> chunk(int64_t chunks, int64_t dim = 0) const;

  // Values

  using UnaryFunction = std::function<at::Tensor(const at::Tensor&)>;
  using BinaryFunction = std::function<at::Tensor(const at::Tensor&, const at::Tensor&)>;
  using NaryFunction = std::function<at::Tensor(at::TensorList)>;
  using NamedFunction = std::function<at::Tensor(const Key&, const at::Tensor&)>;

  /// A Plain tensordict of `function(leaf)`, with this batch size or the one given.
  TensorDict apply(const UnaryFunction& function) const;
  TensorDict apply(const UnaryFunction& function, at::IntArrayRef batch_size) const;
  /// Also passes the leaf of the same key in `other`, or in each of `others` after this one's own.
  TensorDict apply(const TensorDict& other, const BinaryFunction& function) const;
  TensorDict apply(c10::ArrayRef<TensorDict> others, const NaryFunction& function) const;
  /// As `apply`, and also passes each leaf's whole key.
  TensorDict named_apply(const NamedFunction& function) const;
  /// As `apply`, then copies the results into the leaves.
  TensorDict& apply_(const UnaryFunction& function);
  TensorDict& apply_(const TensorDict& other, const BinaryFunction& function);
  TensorDict& apply_(c10::ArrayRef<TensorDict> others, const NaryFunction& function);

  /// An unlocked deep copy of the same kind; a Sub or a View clones to Plain.
  TensorDict clone() const;
  /// A Plain, contiguous deep copy.
  TensorDict to_tensordict() const;
  /// A Plain, contiguous tensordict that copies only what it must.
  TensorDict contiguous() const;
  TensorDict detach() const;
  /// Moves every leaf, and sets the result's device.
  TensorDict to(at::Device device, bool non_blocking = false) const;
  TensorDict to(const std::string& device) const { return to(at::Device(device)); }
  /// Casts the floating-point leaves to a floating-point dtype, and shares the others.
  TensorDict to(at::ScalarType dtype) const;
  TensorDict cpu() const { return to(at::Device(at::kCPU)); }
  /// These two throw TypeError if there is no GPU.
  TensorDict cuda() const { return to(at::Device(at::kCUDA)); }
  TensorDict pin_memory() const;

  // Arithmetic. See also the operators above.

  /// These five write into the leaves, whose shapes and dtypes must be able to hold the result.
  TensorDict& operator+=(const Broadcastable& other);
  TensorDict& operator-=(const Broadcastable& other);
  TensorDict& operator*=(const Broadcastable& other);
  TensorDict& operator/=(const Broadcastable& other);
  /// Moves each leaf the fraction `weight` of the way to `end`.
  TensorDict& lerp_(const Broadcastable& end, const Broadcastable& weight);
  /// Keeps each leaf within the bounds, of which one may be `std::nullopt`.
  TensorDict clamp(const std::optional<Broadcastable>& min, const std::optional<Broadcastable>& max) const;
  /// These five reduce one batch dimension of each leaf. With `keepdim` it stays, with length 1.
  TensorDict sum(int64_t dim, bool keepdim = false) const;
  TensorDict mean(int64_t dim, bool keepdim = false) const;
  TensorDict std(int64_t dim, bool unbiased = true, bool keepdim = false) const;
  TensorDict amin(int64_t dim, bool keepdim = false) const;
  TensorDict amax(int64_t dim, bool keepdim = false) const;

  // Memory

  /// Saves to `path` as `save` does, and returns a tensordict that reads and rewrites that file.
  TensorDict to_saved(const std::filesystem::path& path) const;
  /// Moves the leaves into files in `folder`, where other processes can `load` them, and locks the keys.
  TensorDict& memmap_(const std::filesystem::path& folder);
  /// Moves the leaves into memory that processes forked later share, and locks the keys.
  TensorDict& share_memory_();

 private:
  friend struct detail::Access;
  friend class Value;
  explicit TensorDict(std::shared_ptr<detail::Storage> storage) : storage_(std::move(storage)) {}

  std::shared_ptr<detail::Storage> storage_;
};

/// What a key holds: a tensor, texts or a nested tensordict.
class Value {
 public:
  Value(at::Tensor tensor) : tensor_(std::move(tensor)) {}
  Value(const Texts& texts);
  Value(TensorDict nested) : nested_(std::move(nested.storage_)) {}

  /// Whether it is a tensor or texts.
  bool is_leaf() const { return nested_ == nullptr; }
  bool is_tensor() const { return is_leaf() && !is_texts(); }
  bool is_texts() const { return detail::is_text(tensor_); }
  /// These three throw TypeError if the value is of another sort.
  const at::Tensor& tensor() const;
  Texts texts() const;
  TensorDict tensordict() const;

 private:
  friend struct detail::Access;

  at::Tensor tensor_;
  std::shared_ptr<detail::Storage> nested_;
};

struct Item {
  Key key;
  Value value;
};

/// One side of arithmetic: a tensordict, whose leaves are matched by key; a tensor of the batch's shape, with one value
/// for each row; or a number. Batch sizes broadcast.
class Broadcastable {
 public:
  Broadcastable(TensorDict td) : value_(std::move(td)) {}
  Broadcastable(at::Tensor tensor) : value_(std::move(tensor)) {}
  Broadcastable(at::Scalar number) : number_(std::move(number)) {}
  template <class Number>
    requires std::is_arithmetic_v<Number>
  Broadcastable(Number number) : number_(number) {}
  Broadcastable(detail::EntryProxy&& entry);
  Broadcastable(detail::RowsProxy&& rows);

 private:
  friend struct detail::Access;

  std::optional<Value> value_;
  at::Scalar number_;
};

/// Prints the kind, batch size, keys, shapes and dtypes, and no values.
std::ostream& operator<<(std::ostream& stream, const TensorDict& td);

}  // namespace tensordict

#include <tensordict/core/proxy.h>
