#include <tensordict/core/storage/derived.h>
#include <tensordict/core/storage/lazy_stack.h>
#include <tensordict/core/storage/uneven.h>

#include <ATen/TensorUtils.h>
#include <ATen/ops/zeros.h>
#include <c10/util/accumulate.h>

#include <numeric>

namespace tensordict::detail {
namespace {

class DerivedStorage : public Storage, public std::enable_shared_from_this<DerivedStorage> {
 public:
  DerivedStorage(Kind kind, StoragePtr source, at::IntArrayRef batch)
      : Storage(kind, batch), source_(std::move(source)), source_batch_(source_->batch()) {}

  const StoragePtr& source() const { return source_; }
  std::optional<at::Device> device() const override { return source_->device(); }
  bool is_locked() const override { return source_->is_locked(); }
  void set_locked(bool locked, bool dry_run) override { source_->set_locked(locked, dry_run); }
  bool shares_memory() const override { return source_->shares_memory(); }
  std::vector<std::string> names() const override { return checked_source().names(); }
  std::optional<LeafInfo> describe(const std::string& name) const override { return checked_source().describe(name); }

  DimNames dim_names() const override {
    DimNames names = checked_source().dim_names();
    if (!names.empty()) names = carry(names);
    return given_names_.empty() ? names : replace_front(std::move(names), batch_.size(), given_names_);
  }
  // The source's dimensions are others, so it keeps its own names.
  void set_dim_names(Transaction& tx, const DimNames& names) override {
    tx.on_rollback([self = shared_from_this(), old = given_names_] { self->given_names_ = old; });
    give_names(names);
  }
  void give_names(DimNames names) {
    given_names_ = std::move(names);
    given_names_.resize(batch_.size());
  }

  void check() const override {
    check_source();
    source_->check();
  }

  StoragePtr child(const std::string& name) const override {
    StoragePtr nested = checked_source().child(name);
    if (!nested) return nullptr;
    StoragePtr derived = derive(std::move(nested));
    if (!given_names_.empty()) static_cast<DerivedStorage&>(*derived).given_names_ = given_names_;
    return derived;
  }

  at::Tensor read(const std::string& name) const override {
    const at::Tensor leaf = checked_source().read(name);
    return leaf.defined() ? forward(leaf, name) : leaf;
  }

  void collect_owners(Transaction& tx, std::vector<PlainPtr>& owners) override {
    checked_source().collect_owners(tx, owners);
  }

  void collect_files(std::vector<std::shared_ptr<SavedFile>>& files) const override { source_->collect_files(files); }

  StoragePtr regrouped() const override {
    StoragePtr stack = checked_source().regrouped();
    if (!stack && source_->kind() == Kind::LazyStack) stack = source_;
    if (!stack || is_even(*stack)) return nullptr;
    return arrange_members(
        stack, batch_, [&](const at::Tensor& positions) { return forward(positions, {}); }, dim_names());
  }

  bool members_differ() const override {
    const StoragePtr grouped = regrouped();
    return grouped && !is_even(*grouped);
  }

  void for_each(Visitor visit) const override {
    const StoragePtr grouped = regrouped();
    grouped ? grouped->for_each(visit) : Storage::for_each(visit);
  }

  void write(Transaction& tx, const std::string& name, const BatchIndex& index, const Payload& payload) override {
    check_source();
    const Shape shape = check_payload(tx, name, batch_, index, payload);
    if (index.is_whole()) return write_whole(tx, name, payload);
    if (shares_memory()) {
      std::vector<PlainPtr> owners;
      collect_owners(tx, owners);
      const bool detach = owners[0]->belongs_to_tree() && payload.tensor.defined();
      return tx.write(name, read(name), index, detach ? Payload{payload.tensor.detach()} : payload);
    }
    // Reading gives a copy, so find where each written element lives in the source.
    std::vector<at::Tensor> coordinates = coordinates_of(source_->batch());
    for (at::Tensor& positions : coordinates) positions = index.read(forward(positions.contiguous(), name));
    write_at(tx, *source_, name, shape, coordinates, payload);
  }

 protected:
  virtual void check_source() const {
    if (source_->batch() != at::IntArrayRef(source_batch_)) {
      fail<ShapeError>("the source of this ", kind_name(kind()), " has changed its batch size from ", source_batch_,
                       " to ", source_->batch());
    }
  }
  Storage& checked_source() const {
    check_source();
    return *source_;
  }
  /// The same kind over a child of the source, which may have more batch dimensions.
  virtual StoragePtr derive(StoragePtr nested) const = 0;
  /// The source's dimension names, of which there are some, as they appear here.
  virtual DimNames carry(const DimNames& names) const = 0;
  /// A leaf of the source as it appears here.
  virtual at::Tensor forward(const at::Tensor& leaf, const std::string& name) const = 0;
  virtual void write_whole(Transaction& tx, const std::string& name, const Payload& payload) = 0;

  StoragePtr source_;
  Shape source_batch_;
  DimNames given_names_;  // of the first dimensions, in place of the source's
};

class SubStorage final : public DerivedStorage {
 public:
  SubStorage(StoragePtr source, at::IntArrayRef batch, BatchIndex index, Guard guard)
      : DerivedStorage(Kind::Sub, std::move(source), batch), index_(std::move(index)), guard_(std::move(guard)) {}

  bool shares_memory() const override { return index_.is_basic() && source_->shares_memory(); }

  // Of a lazy stack whose members differ, only those that hold these rows count.
  std::vector<std::string> names() const override {
    const StoragePtr grouped = regrouped();
    return grouped ? grouped->names() : DerivedStorage::names();
  }
  std::optional<LeafInfo> describe(const std::string& name) const override {
    std::optional<LeafInfo> leaf = DerivedStorage::describe(name);
    const StoragePtr grouped = leaf && leaf->alike ? nullptr : regrouped();
    if (grouped) leaf = grouped->describe(name);
    return leaf;
  }
  StoragePtr child(const std::string& name) const override {
    const StoragePtr grouped = regrouped_for(name);
    return grouped ? grouped->child(name) : DerivedStorage::child(name);
  }

  at::Tensor read(const std::string& name) const override {
    if (const StoragePtr grouped = regrouped_for(name)) return grouped->read(name);
    if (source_->kind() != Kind::Saved || !describe(name)) return DerivedStorage::read(name);
    // The whole leaf may not fit in memory.
    return source_->index(BatchIndex(source_batch_, index_.steps()))->read(name);
  }

  // Only some rows of an entry are this tensordict's, so binding means writing, into zeros if the entry is new.
  void bind(Transaction& tx, const std::string& name, Value value) override {
    if (!has_entry(*this, name)) add_zeros(tx, checked_source(), name, value, batch_.size());
    const StoragePtr nested = child(name);
    if (value.is_leaf() == static_cast<bool>(nested)) {
      fail<TypeError>(tx.at(name), " cannot change between a tensor and a nested tensordict in only some rows");
    }
    if (!nested) return write_whole(tx, name, {Access::tensor(value)});
    const Context::Descent descent(tx, name);
    Access::nested(value)->for_each([&](const std::string& inner, const Value& entry) {
      check_fits(tx, inner, entry, nested->batch());
      nested->bind(tx, inner, entry);
    });
  }

 private:
  /// `regrouped`, which looks at every entry of a lazy stack, unless `name` is a tensor that all members have alike.
  StoragePtr regrouped_for(const std::string& name) const {
    if (source_->kind() == Kind::Plain || source_->kind() == Kind::Saved) return nullptr;
    const std::optional<LeafInfo> leaf = source_->describe(name);
    return leaf && leaf->alike ? nullptr : regrouped();
  }

  void check_source() const override { guard_ ? guard_() : DerivedStorage::check_source(); }
  StoragePtr derive(StoragePtr nested) const override { return make_sub(std::move(nested), index_, guard_); }
  DimNames carry(const DimNames& names) const override {
    return carry_names(names, index_.source_dims(), origins_of(index_));
  }
  at::Tensor forward(const at::Tensor& leaf, const std::string& /*name*/) const override { return index_.read(leaf); }
  void write_whole(Transaction& tx, const std::string& name, const Payload& payload) override {
    source_->write(tx, name, tx.keep(index_), payload);
  }

  BatchIndex index_;
  Guard guard_;
};

/// A View shows every element once, so a value can be turned back into the source's shape.
class ViewStorage : public DerivedStorage {
 public:
  ViewStorage(StoragePtr source, at::IntArrayRef batch) : DerivedStorage(Kind::View, std::move(source), batch) {}

  void bind(Transaction& tx, const std::string& name, Value value) override {
    checked_source().bind(tx, name, map_value(value, batch_.size(), source_batch_, [&](const at::Tensor& leaf) {
                            return backward(leaf);
                          }));
  }

 private:
  virtual at::Tensor backward(const at::Tensor& leaf) const = 0;
  void write_whole(Transaction& tx, const std::string& name, const Payload& payload) override {
    source_->write(tx, name, tx.keep(BatchIndex(source_batch_)),
                   payload.number ? payload : Payload{backward(payload.tensor)});
  }
};

class ReshapedStorage final : public ViewStorage {
 public:
  /// `origins` is for the dimensions that come from the first `dims` of the source.
  ReshapedStorage(StoragePtr source, at::IntArrayRef batch, std::size_t dims, Origins origins)
      : ViewStorage(std::move(source), batch), dims_(dims), origins_(std::move(origins)) {}

 private:
  StoragePtr derive(StoragePtr nested) const override {
    const Shape batch = replace_prefix(nested->batch(), source_batch_.size(), batch_);
    return std::make_shared<ReshapedStorage>(std::move(nested), batch, dims_, origins_);
  }
  DimNames carry(const DimNames& names) const override { return carry_names(names, dims_, origins_); }
  at::Tensor forward(const at::Tensor& leaf, const std::string& name) const override {
    const Shape sizes = replace_prefix(leaf.sizes(), source_batch_.size(), batch_);
    if (!leaf.is_contiguous() && shares_memory() && !at::detail::computeStride(leaf.sizes(), leaf.strides(), sizes)) {
      fail<ShapeError>("view: ", quote(name), " has shape ", leaf.sizes(), " and strides ", leaf.strides(),
                       ", which cannot be viewed with batch size ", batch_, "; use reshape");
    }
    return reshape_leaf(leaf, sizes);
  }
  at::Tensor backward(const at::Tensor& leaf) const override {
    return reshape_leaf(leaf, replace_prefix(leaf.sizes(), batch_.size(), source_batch_));
  }

  std::size_t dims_;
  Origins origins_;
};

Shape permuted(at::IntArrayRef sizes, at::IntArrayRef dims) {
  Shape result(sizes.begin(), sizes.end());
  for (std::size_t i = 0; i < dims.size(); ++i) result[i] = sizes[dims[i]];
  return result;
}

class PermutedStorage final : public ViewStorage {
 public:
  PermutedStorage(StoragePtr source, at::IntArrayRef batch, at::IntArrayRef dims)
      : ViewStorage(std::move(source), batch), dims_(dims), inverse_(dims.size()) {
    for (int64_t i = 0; i < std::ssize(dims); ++i) inverse_[dims[i]] = i;
  }

  bool is_undone_by(at::IntArrayRef dims) const { return dims == at::IntArrayRef(inverse_); }

 private:
  static at::Tensor permute_front(const at::Tensor& leaf, at::IntArrayRef dims) {
    Shape order(leaf.dim());
    std::iota(order.begin(), order.end(), 0);
    return leaf.permute(permuted(order, dims));
  }
  StoragePtr derive(StoragePtr nested) const override {
    const Shape batch = permuted(nested->batch(), dims_);
    return std::make_shared<PermutedStorage>(std::move(nested), batch, dims_);
  }
  DimNames carry(const DimNames& names) const override { return carry_names(names, dims_.size(), dims_); }
  at::Tensor forward(const at::Tensor& leaf, const std::string& /*name*/) const override {
    return permute_front(leaf, dims_);
  }
  at::Tensor backward(const at::Tensor& leaf) const override { return permute_front(leaf, inverse_); }

  Shape dims_;
  Shape inverse_;
};

/// An even source, of whose batch dimensions only the first few count.
class ShortenedStorage final : public DerivedStorage {
 public:
  ShortenedStorage(const StoragePtr& source, std::size_t dims)
      : DerivedStorage(Kind::View, source, source->batch().slice(0, dims)) {}

  StoragePtr regrouped() const override { return nullptr; }

  // Its children are the source's own, so names are too.
  void set_dim_names(Transaction& tx, const DimNames& names) override {
    DimNames front = names;
    front.resize(batch_.size());
    source_->set_dim_names(tx, replace_front(checked_source().dim_names(), source_batch_.size(), front));
  }

  std::optional<LeafInfo> describe(const std::string& name) const override {
    std::optional<LeafInfo> leaf = DerivedStorage::describe(name);
    if (leaf) leaf->features = concat(at::IntArrayRef(source_batch_).slice(batch_.size()), leaf->features);
    return leaf;
  }
  void bind(Transaction& tx, const std::string& name, Value value) override {
    check_fits(tx, name, value, source_batch_);
    checked_source().bind(tx, name, std::move(value));
  }

 private:
  StoragePtr derive(StoragePtr nested) const override { return nested; }
  DimNames carry(const DimNames& names) const override { return resize_names(names, batch_.size()); }
  at::Tensor forward(const at::Tensor& leaf, const std::string& /*name*/) const override { return leaf; }
  void write_whole(Transaction& tx, const std::string& name, const Payload& payload) override {
    source_->write(tx, name, tx.keep(BatchIndex(batch_)), payload);
  }
};

}  // namespace

StoragePtr make_sub(StoragePtr source, BatchIndex index, Guard guard) {
  const Shape batch = replace_prefix(source->batch(), index.source_dims(), index.shape());
  return std::make_shared<SubStorage>(std::move(source), batch, std::move(index), std::move(guard));
}

StoragePtr make_named_sub(StoragePtr source, BatchIndex index, DimNames names) {
  StoragePtr sub = make_sub(std::move(source), std::move(index));
  if (sub->dim_names() != names) static_cast<SubStorage&>(*sub).give_names(std::move(names));
  return sub;
}

StoragePtr make_reshaped(const StoragePtr& source, at::IntArrayRef batch, Origins origins) {
  StoragePtr made = std::make_shared<ReshapedStorage>(source, batch, source->batch().size(), std::move(origins));
  for (const auto* view = dynamic_cast<const ReshapedStorage*>(source.get()); view != nullptr;
       view = dynamic_cast<const ReshapedStorage*>(view->source().get())) {
    if (view->source()->batch() == batch && view->source()->dim_names() == made->dim_names()) return view->source();
  }
  return made;
}

StoragePtr make_permuted(const StoragePtr& source, at::IntArrayRef dims) {
  StoragePtr made = std::make_shared<PermutedStorage>(source, permuted(source->batch(), dims), dims);
  const auto* view = dynamic_cast<const PermutedStorage*>(source.get());
  const bool undoes = view != nullptr && view->is_undone_by(dims) && view->source()->dim_names() == made->dim_names();
  return undoes ? view->source() : made;
}

StoragePtr make_shortened(const StoragePtr& source, std::size_t dims) {
  if (source->batch().size() == dims) return source;
  const StoragePtr grouped = regroup(source);
  if (is_even(*grouped)) return std::make_shared<ShortenedStorage>(grouped, dims);
  const LazyStackStorage& stack = *as_lazy_stack(*grouped);
  std::vector<StoragePtr> members = stack.members();
  for (StoragePtr& member : members) member = make_shortened(member, dims - 1);
  return std::make_shared<LazyStackStorage>(std::move(members), stack.stack_dim(), stack.stack_dim_name());
}

void write_at(Transaction& tx, Storage& target, const std::string& name, at::IntArrayRef shape,
              const std::vector<at::Tensor>& coordinates, const Payload& payload) {
  const int64_t count = c10::multiply_integers(shape);
  BatchIndex::Steps steps;
  for (const at::Tensor& positions : coordinates) steps.push_back(BatchIndex::Step::pick(positions.reshape({count})));
  if (steps.empty()) steps.push_back({BatchIndex::Step::Type::PickNewAxis, 0, 1, 1, at::zeros({count}, at::kLong)});
  const at::Tensor& value = payload.tensor;
  target.write(
      tx, name, tx.keep(BatchIndex(target.batch(), std::move(steps))),
      payload.number ? payload : Payload{reshape_leaf(value, replace_prefix(value.sizes(), shape.size(), {count}))});
}

Shape check_payload(const Transaction& tx, const std::string& name, at::IntArrayRef batch, const BatchIndex& index,
                    const Payload& payload) {
  Shape shape = replace_prefix(batch, index.source_dims(), index.shape());
  if (!payload.number && !starts_with(payload.tensor.sizes(), shape)) {
    fail<ShapeError>(tx.at(name), " needs a value whose shape starts with ", shape, ", but got ",
                     payload.tensor.sizes());
  }
  return shape;
}

}  // namespace tensordict::detail
