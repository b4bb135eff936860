#include <tensordict/core/storage/derived.h>
#include <tensordict/core/storage/lazy_stack.h>
#include <tensordict/core/storage/uneven.h>

#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <c10/util/accumulate.h>

#include <map>

namespace tensordict::detail {
namespace {

using Step = BatchIndex::Step;

/// An index taken apart into what it does to the stack dimension and what it does to each member.
struct Split {
  std::vector<int64_t> chosen;
  BatchIndex::Steps rest;
  std::optional<int64_t> stack_dim;  // in the result; none if one member is selected
};

/// Nothing if the result cannot be a lazy stack or a member.
std::optional<Split> split_index(const BatchIndex& index, at::IntArrayRef batch, int64_t stack_dim) {
  Split split;
  Step own = Step::slice(0, batch[stack_dim]);
  int64_t dim = 0;
  int64_t result_dim = 0;
  for (const Step& step : index.steps()) {
    if (step.consumes_dim() && dim == stack_dim) {
      own = step;
    } else {
      if (step.picks.defined()) return std::nullopt;
      split.rest.push_back(step);
      if (dim <= stack_dim && step.type != Step::Type::Select) ++result_dim;
    }
    if (step.consumes_dim()) ++dim;
  }
  if (own.type != Step::Type::Select) split.stack_dim = result_dim + std::max<int64_t>(stack_dim - dim, 0);
  if (own.picks.defined()) {
    if (own.picks.dim() != 1) return std::nullopt;
    split.chosen.assign(own.picks.const_data_ptr<int64_t>(), own.picks.const_data_ptr<int64_t>() + own.picks.numel());
  } else {
    for (int64_t i = 0; i < own.length; ++i) split.chosen.push_back(own.start + i * own.stride);
  }
  return split.chosen.empty() ? std::nullopt : std::optional(std::move(split));
}

}  // namespace

LazyStackStorage::LazyStackStorage(std::vector<StoragePtr> members, int64_t dim, std::string dim_name,
                                   std::string prefix)
    : Storage(Kind::LazyStack, members[0]->batch()),
      members_(std::move(members)),
      dim_(dim),
      dim_name_(std::move(dim_name)),
      member_batch_(batch_),
      prefix_(std::move(prefix)) {
  batch_.insert(batch_.begin() + dim, std::ssize(members_));
}

const StoragePtr& LazyStackStorage::member(std::size_t position) const {
  const StoragePtr& member = members_[position];
  if (member->batch() != at::IntArrayRef(member_batch_)) {
    fail<ShapeError>("member ", position, " of this lazy stack has changed its batch size from ", member_batch_, " to ",
                     member->batch());
  }
  return member;
}

void LazyStackStorage::check() const {
  for (std::size_t i = 0; i < members_.size(); ++i) member(i)->check();
}

bool LazyStackStorage::is_locked() const {
  return std::ranges::any_of(members_, [](const StoragePtr& member) { return member->is_locked(); });
}

void LazyStackStorage::set_locked(bool locked, bool dry_run) {
  for (const StoragePtr& member : members_) member->set_locked(locked, dry_run);
}

DimNames LazyStackStorage::dim_names() const {
  DimNames names = member(0)->dim_names();
  if (names.empty() && dim_name_.empty()) return names;
  for (std::size_t i = 1; i < members_.size() && !names.empty(); ++i) {
    const DimNames other = member(i)->dim_names();
    for (int64_t dim = 0; dim < std::ssize(names); ++dim) {
      if (names[dim] != name_at(other, dim)) names[dim].clear();
    }
  }
  names.resize(member_batch_.size());
  names.insert(names.begin() + dim_, std::ranges::count(names, dim_name_) > 0 ? std::string() : dim_name_);
  return resize_names(std::move(names), batch_.size());
}

void LazyStackStorage::set_dim_names(Transaction& tx, const DimNames& names) {
  tx.on_rollback([self = shared_from_this(), old = dim_name_] { self->dim_name_ = old; });
  dim_name_ = name_at(names, dim_);
  const DimNames others = carry_names(names, batch_.size(), spliced_origins(batch_.size(), dim_, 1, 0));
  for (std::size_t i = 0; i < members_.size(); ++i) member(i)->set_dim_names(tx, others);
}

std::vector<std::string> LazyStackStorage::names() const {
  check();
  std::vector<std::string> names = members_[0]->names();
  std::erase_if(names, [&](const std::string& name) {
    const bool is_leaf = members_[0]->describe(name).has_value();
    return std::ranges::any_of(
        members_, [&](const StoragePtr& member) { return is_leaf ? !member->describe(name) : !member->child(name); });
  });
  return names;
}

bool LazyStackStorage::members_differ() const {
  check();
  const StoragePtr first = regroup(members_[0]);
  return std::ranges::any_of(members_, [&](const StoragePtr& member) {
    return !is_even(*member) || (member != members_[0] && !are_alike(*first, *regroup(member)));
  });
}

// Whatever reads the whole stack would otherwise drop, without a word, the keys that only some members have.
void LazyStackStorage::for_each(Visitor visit) const {
  if (const std::vector<std::string> partial = partial_names(*this); !partial.empty()) {
    fail<KeyError>(
        "lazy stack: ", quote(prefix_ + partial[0]),
        " is in some members but not in every member, so they cannot become one; select the common keys first");
  }
  Storage::for_each(visit);
}

StoragePtr LazyStackStorage::child(const std::string& name) const {
  std::vector<StoragePtr> children;
  for (std::size_t i = 0; i < members_.size(); ++i) {
    if (!children.emplace_back(member(i)->child(name))) return nullptr;
  }
  // Where the children's batch sizes differ, the dimensions from there on count as features.
  at::IntArrayRef common = children[0]->batch();
  for (const StoragePtr& child : children) {
    common = common.slice(0, std::ranges::mismatch(common, child->batch()).in1 - common.begin());
  }
  const std::size_t dims = common.size();
  for (StoragePtr& child : children) child = make_shortened(child, dims);
  return std::make_shared<LazyStackStorage>(std::move(children), dim_, dim_name_, prefix_ + name + ".");
}

at::Tensor LazyStackStorage::read(const std::string& name) const {
  std::vector<at::Tensor> leaves;
  leaves.reserve(members_.size());
  for (std::size_t i = 0; i < members_.size(); ++i) {
    if (!leaves.emplace_back(member(i)->read(name)).defined()) return {};
  }
  check_alike(Context("lazy stack"), prefix_ + name, leaves, -1);
  return joined(leaves, [&](at::TensorList parts) { return at::stack(parts, dim_); });
}

std::optional<LeafInfo> LazyStackStorage::describe(const std::string& name) const {
  std::optional<LeafInfo> info = member(0)->describe(name);
  for (std::size_t i = 1; info && i < members_.size(); ++i) {
    const std::optional<LeafInfo> other = member(i)->describe(name);
    if (!other) return std::nullopt;
    if (other == info) continue;
    info->alike = false;
    for (std::size_t dim = 0; dim < info->features.size(); ++dim) {
      if (dim >= other->features.size() || other->features[dim] != info->features[dim]) info->features[dim] = -1;
    }
  }
  return info;
}

void LazyStackStorage::bind(Transaction& tx, const std::string& name, Value value) {
  for (int64_t i = 0; i < std::ssize(members_); ++i) {
    member(i)->bind(tx, name, map_value(value, batch_.size(), member_batch_, [&](const at::Tensor& leaf) {
                      return leaf.select(dim_, i);
                    }));
  }
}

void LazyStackStorage::write(Transaction& tx, const std::string& name, const BatchIndex& index,
                             const Payload& payload) {
  const Shape shape = check_payload(tx, name, batch_, index, payload);
  // A Sub without elements may show an entry that the members which its index names do not have.
  if (c10::multiply_integers(shape) == 0 && !describe(name)) return;
  if (std::optional<Split> split = split_index(index, batch_, dim_)) {
    const BatchIndex& rest = tx.keep(BatchIndex(member_batch_, std::move(split->rest)));
    for (int64_t i = 0; i < std::ssize(split->chosen); ++i) {
      const bool shared = payload.number || !split->stack_dim;
      member(split->chosen[i])
          ->write(tx, name, rest, shared ? payload : Payload{payload.tensor.select(*split->stack_dim, i)});
    }
    return;
  }
  // Find each written element's member and its position there.
  std::vector<at::Tensor> coordinates = coordinates_of(batch_);
  for (at::Tensor& positions : coordinates) positions = index.read(positions).reshape({-1}).contiguous();
  const at::Tensor owners = coordinates[dim_];
  coordinates.erase(coordinates.begin() + dim_);
  std::map<int64_t, std::vector<int64_t>> elements;
  if (owners.numel() == 0) elements[0] = {};  // An empty write is still checked.
  for (int64_t i = 0; i < owners.numel(); ++i) elements[owners.const_data_ptr<int64_t>()[i]].push_back(i);
  at::Tensor rows = payload.tensor;
  if (rows.defined()) rows = reshape_leaf(rows, replace_prefix(rows.sizes(), shape.size(), {owners.numel()}));
  for (const auto& [position, places] : elements) {
    const at::Tensor chosen = at::tensor(places, at::kLong);
    std::vector<at::Tensor> own = coordinates;
    for (at::Tensor& positions : own) positions = positions.index_select(0, chosen);
    write_at(tx, *member(position), name, chosen.sizes(), own,
             payload.number ? payload : Payload{BatchIndex({rows.size(0)}, {Step::pick(chosen)}).read(rows)});
  }
}

void LazyStackStorage::collect_owners(Transaction& tx, std::vector<PlainPtr>& owners) {
  for (std::size_t i = 0; i < members_.size(); ++i) member(i)->collect_owners(tx, owners);
}

void LazyStackStorage::collect_files(std::vector<std::shared_ptr<SavedFile>>& files) const {
  for (const StoragePtr& member : members_) member->collect_files(files);
}

StoragePtr LazyStackStorage::index(const BatchIndex& index) const {
  std::optional<Split> split = split_index(index, batch_, dim_);
  if (!split) return Storage::index(index);
  const BatchIndex rest(member_batch_, std::move(split->rest));
  std::vector<StoragePtr> chosen;
  chosen.reserve(split->chosen.size());
  for (const int64_t i : split->chosen) chosen.push_back(rest.is_whole() ? member(i) : member(i)->index(rest));
  if (!split->stack_dim) return chosen[0];
  return std::make_shared<LazyStackStorage>(std::move(chosen), *split->stack_dim, dim_name_, prefix_);
}

StoragePtr LazyStackStorage::clone() const {
  std::vector<StoragePtr> clones;
  clones.reserve(members_.size());
  for (std::size_t i = 0; i < members_.size(); ++i) clones.push_back(member(i)->clone());
  return std::make_shared<LazyStackStorage>(std::move(clones), dim_, dim_name_);
}

}  // namespace tensordict::detail
