#include <tensordict/core/storage/derived.h>
#include <tensordict/core/storage/lazy_stack.h>
#include <tensordict/core/storage/uneven.h>

#include <ATen/ops/zeros.h>

#include <unordered_set>

namespace tensordict::detail {
namespace {

/// For each batch dimension of some tensordict, the positions of chosen elements along it.
using Coordinates = std::vector<at::Tensor>;

BatchIndex row_at(at::IntArrayRef batch, int64_t dim, int64_t position) {
  return BatchIndex::along(batch, dim, BatchIndex::Step::select(position));
}

StoragePtr elements_of(const StoragePtr& source, at::IntArrayRef shape, const Coordinates& coordinates, DimNames names);

/// Cuts the chosen elements along each dimension in which their member changes.
StoragePtr elements_of_stack(const LazyStackStorage& stack, at::IntArrayRef shape, Coordinates coordinates,
                             DimNames names) {
  const at::Tensor owners = coordinates[stack.stack_dim()];
  const bool none = owners.numel() == 0;
  for (int64_t dim = 0; !none && dim < owners.dim(); ++dim) {
    if (owners.equal(owners.narrow(dim, 0, 1).expand_as(owners))) continue;
    std::vector<StoragePtr> pieces;
    const DimNames others = carry_names(names, shape.size(), spliced_origins(shape.size(), dim, 1, 0));
    for (int64_t i = 0; i < shape[dim]; ++i) {
      Coordinates piece = coordinates;
      for (at::Tensor& positions : piece) positions = positions.select(dim, i);
      pieces.push_back(elements_of_stack(stack, piece[0].sizes(), piece, others));
    }
    return std::make_shared<LazyStackStorage>(std::move(pieces), dim, name_at(names, dim));
  }
  coordinates.erase(coordinates.begin() + stack.stack_dim());
  return elements_of(stack.members()[none ? 0 : owners.min().item<int64_t>()], shape, coordinates, std::move(names));
}

StoragePtr elements_of(const StoragePtr& source, at::IntArrayRef shape, const Coordinates& coordinates,
                       DimNames names) {
  using Step = BatchIndex::Step;
  const StoragePtr grouped = regroup(source);
  if (!is_even(*grouped)) return elements_of_stack(*as_lazy_stack(*grouped), shape, coordinates, std::move(names));
  BatchIndex::Steps steps;
  for (const at::Tensor& positions : coordinates) {
    steps.push_back(shape.empty() ? Step::select(positions.item<int64_t>()) : Step::pick(positions));
  }
  if (steps.empty() && !shape.empty()) steps.push_back({Step::Type::PickNewAxis, 0, 1, 1, at::zeros(shape, at::kLong)});
  return make_named_sub(grouped, BatchIndex(grouped->batch(), std::move(steps)), std::move(names));
}

std::vector<TensorDict> regroup_all(c10::ArrayRef<TensorDict> inputs) {
  std::vector<TensorDict> grouped;
  grouped.reserve(inputs.size());
  for (const TensorDict& input : inputs) grouped.push_back(wrap(regroup(Access::storage(input))));
  return grouped;
}

/// One row of each input, tied to it.
std::vector<TensorDict> rows_at(c10::ArrayRef<TensorDict> inputs, int64_t dim, int64_t position) {
  std::vector<TensorDict> rows;
  rows.reserve(inputs.size());
  for (const TensorDict& input : inputs) {
    const LazyStackStorage* stack = as_lazy_stack(storage_of(input));
    rows.push_back(wrap(stack != nullptr && stack->stack_dim() == dim
                            ? stack->members()[position]
                            : make_sub(Access::storage(input), row_at(storage_of(input).batch(), dim, position))));
  }
  return rows;
}

StoragePtr stack_of_parts(c10::ArrayRef<TensorDict> inputs,
                          c10::function_ref<TensorDict(c10::ArrayRef<TensorDict>)> function) {
  std::vector<TensorDict> grouped = regroup_all(inputs);
  const std::optional<int64_t> dim = uneven_dim(grouped);
  if (!dim) return Access::storage(function(grouped));
  // A Sub reads a whole leaf of its source, which is a copy unless that is Plain.
  for (TensorDict& input : grouped) {
    if (is_even(input)) input = wrap(as_plain_or_snapshot(input));
  }
  std::vector<StoragePtr> results(storage_of(grouped[0]).batch()[*dim]);
  for (int64_t i = 0; i < std::ssize(results); ++i) results[i] = stack_of_parts(rows_at(grouped, *dim, i), function);
  return std::make_shared<LazyStackStorage>(std::move(results), *dim, name_at(storage_of(inputs[0]).dim_names(), *dim));
}

/// Every operation on a lazy stack compares all of its members, so the usual ones are compared without allocating.
bool plain_alike(const PlainStorage& a, const PlainStorage& b) {
  if (a.batch() != b.batch() || a.entries().size() != b.entries().size()) return false;
  return std::ranges::all_of(a.entries(), [&](const Entry& entry) {
    const std::size_t place = b.entries().place_of(entry.name, a.entries().place_of(entry));
    if (place == EntryTable::kMissing || b.entries()[place].is_leaf() != entry.value.is_leaf()) return false;
    if (!entry.value.is_leaf()) return plain_alike(*plain_child(entry.value), *plain_child(b.entries()[place]));
    const at::Tensor& x = Access::tensor(entry.value);
    const at::Tensor& y = Access::tensor(b.entries()[place]);
    return x.sizes() == y.sizes() && x.dtype() == y.dtype() && x.device() == y.device();
  });
}

TensorDict dense_if_even(const StoragePtr& storage) {
  return wrap(is_even(*storage) ? as_plain_or_snapshot(wrap(storage)) : storage);
}

}  // namespace

bool are_alike(const Storage& a, const Storage& b) {
  if (a.kind() == Kind::Plain && b.kind() == Kind::Plain) {
    return plain_alike(static_cast<const PlainStorage&>(a), static_cast<const PlainStorage&>(b));
  }
  const std::vector<std::string> names = a.names();
  if (a.batch() != b.batch() || names.size() != b.names().size()) return false;
  return std::ranges::all_of(names, [&](const std::string& name) {
    if (const std::optional<LeafInfo> leaf = a.describe(name)) return leaf == b.describe(name);
    const StoragePtr other = b.child(name);
    return other && are_alike(*a.child(name), *other);
  });
}

StoragePtr regroup(const StoragePtr& storage) {
  const StoragePtr grouped = storage->regrouped();
  return grouped ? grouped : storage;
}

std::vector<std::string> partial_names(const Storage& level) {
  std::vector<std::string> partial;
  if (is_even(level)) return partial;
  const std::vector<std::string> common = level.names();
  std::unordered_set<std::string> seen(common.begin(), common.end());
  for_each_part(wrap(borrow(level)), [&](c10::ArrayRef<TensorDict> part) {
    for (const std::string& name : storage_of(part[0]).names()) {
      if (seen.insert(name).second) partial.push_back(name);
    }
  });
  return partial;
}

StoragePtr arrange_members(const StoragePtr& source, at::IntArrayRef batch, LeafFunction arrange, DimNames names) {
  Coordinates coordinates = coordinates_of(source->batch());
  for (at::Tensor& positions : coordinates) positions = arrange(positions);
  return elements_of(source, batch, coordinates, std::move(names));
}

StoragePtr map_batch(const Storage& source, at::IntArrayRef batch, LeafFunction arrange, FindOrigins origins) {
  if (is_even(source)) return map_leaves(source, batch, arrange, origins);
  const DimNames names = carry_names(source.dim_names(), source.batch().size(), origins());
  const TensorDict arranged = wrap(arrange_members(borrow(source), batch, arrange, names));
  return Access::storage(map_parts(arranged, [](const TensorDict& part) { return part.to_tensordict(); }));
}

TensorDict restack(c10::ArrayRef<TensorDict> members, int64_t dim) {
  std::vector<StoragePtr> storages;
  storages.reserve(members.size());
  for (const TensorDict& member : members) storages.push_back(Access::storage(member));
  return dense_if_even(std::make_shared<LazyStackStorage>(std::move(storages), dim));
}

TensorDict with_names(TensorDict result, const TensorDict& source, at::IntArrayRef origins) {
  const DimNames names = carry_names(storage_of(source).dim_names(), source.dim(), origins);
  if (storage_of(result).dim_names() != names) result.set_names(names);
  return result;
}

std::optional<int64_t> uneven_dim(c10::ArrayRef<TensorDict> inputs) {
  for (const TensorDict& input : inputs) {
    const StoragePtr grouped = regroup(Access::storage(input));
    if (!is_even(*grouped)) return as_lazy_stack(*grouped)->stack_dim();
  }
  return std::nullopt;
}

void for_each_part(c10::ArrayRef<TensorDict> inputs, c10::function_ref<void(c10::ArrayRef<TensorDict>)> visit) {
  const std::vector<TensorDict> grouped = regroup_all(inputs);
  const std::optional<int64_t> dim = uneven_dim(grouped);
  if (!dim) return visit(grouped);
  for (int64_t i = 0; i < storage_of(grouped[0]).batch()[*dim]; ++i) for_each_part(rows_at(grouped, *dim, i), visit);
}

TensorDict map_parts(c10::ArrayRef<TensorDict> inputs,
                     c10::function_ref<TensorDict(c10::ArrayRef<TensorDict>)> function) {
  return dense_if_even(stack_of_parts(inputs, function));
}

TensorDict map_parts(const TensorDict& input, c10::function_ref<TensorDict(const TensorDict&)> function) {
  return map_parts(c10::ArrayRef(input), [&](c10::ArrayRef<TensorDict> part) { return function(part[0]); });
}

void for_each_holder(const StoragePtr& target, const TensorDict& value,
                     c10::function_ref<void(Storage&, const TensorDict&)> visit) {
  if (is_even(value) || !starts_with(value.batch_size(), target->batch())) return visit(*target, value);
  const StoragePtr grouped = regroup(target);
  const LazyStackStorage* stack = as_lazy_stack(*grouped);
  if (stack == nullptr) return visit(*target, value);
  stack->check();
  const Storage& source = storage_of(value);
  for (int64_t i = 0; i < std::ssize(stack->members()); ++i) {
    for_each_holder(stack->members()[i], wrap(source.index(row_at(source.batch(), stack->stack_dim(), i))), visit);
  }
}

}  // namespace tensordict::detail
