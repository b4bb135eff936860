#include "core/kinds.h"

#include <tensordict/core/io.h>

#include <numeric>

namespace tensordict::testing {
namespace {

std::vector<int64_t> extended(at::IntArrayRef shape, at::IntArrayRef more) {
  std::vector<int64_t> sizes = shape.vec();
  sizes.insert(sizes.end(), more.begin(), more.end());
  return sizes;
}

/// Each feature differs from the others, so a write that mixes features up is seen.
at::Tensor features(const at::Tensor& ids, at::IntArrayRef shape, at::ScalarType dtype) {
  const at::Tensor column = ids.reshape(extended(ids.sizes(), std::vector<int64_t>(shape.size(), 1)));
  return (column + column * (column - 1) * make_ids(shape, 0)).to(dtype).contiguous();
}

at::Tensor with_gaps(const at::Tensor& leaf) { return at::stack({leaf, leaf}, -1).select(-1, 1); }

/// What elements of one sort have beyond `leaves_for`.
std::vector<std::pair<Key, at::Tensor>> own_leaves(const at::Tensor& ids, Layout layout, int64_t sort) {
  if (layout == Layout::OwnShapes) {
    return {{"a", features(ids, {2 + sort}, at::kDouble)},
            {{"next", "team", "z"}, features(ids, {1 + sort, 2}, at::kLong)}};
  }
  if (layout != Layout::OwnKeys || sort == 0) return {};
  if (sort == 1) return {{"b", features(ids, {2}, at::kDouble)}, {{"next", "c"}, features(ids, {}, at::kLong)}};
  return {{{"b", "z"}, features(ids, {}, at::kLong)}};
}

std::string leaf_difference(const TensorDict& td, const std::vector<std::pair<Key, at::Tensor>>& leaves) {
  if (td.keys(Scope::Leaves).size() != leaves.size()) return c10::str("other keys: ", td);
  for (const auto& [key, wanted] : leaves) {
    const at::Tensor leaf = td.get(key);
    if (leaf.dtype() != wanted.dtype() || !leaf.equal(wanted)) return c10::str(key, " is ", leaf, ", not ", wanted);
  }
  return {};
}

std::vector<int64_t> reversed_dims(const at::Tensor& ids) {
  std::vector<int64_t> dims(ids.dim());
  std::iota(dims.rbegin(), dims.rend(), 0);
  return dims;
}

Subject lazy(std::string_view inner, const at::Tensor& ids, Layout layout, int64_t dim) {
  if (ids.dim() == 0 || ids.size(dim) == 0) return make_subject("plain", ids, layout);
  std::vector<Subject> parts;
  std::vector<TensorDict> members;
  for (const at::Tensor& row : ids.unbind(dim)) {
    members.push_back(parts.emplace_back(make_subject(inner, row, layout)).td);
  }
  return {lazy_stack(members, dim), [parts, dim, layout] {
            std::vector<TensorDict> rows;
            rows.reserve(parts.size());
            for (const Subject& part : parts) rows.push_back(part.behind());
            return is_uneven(layout) ? lazy_stack(rows, dim) : stack(rows, dim);
          }};
}

Subject sub_by_integer(std::string_view inner, const at::Tensor& ids, Layout layout) {
  const Subject parent = make_subject(inner, at::stack({at::ones_like(ids), ids}), layout);
  return {parent.td.sub({1}), [parent] { return parent.behind().index({1}); }};
}

Subject sub_by_tensor(std::string_view inner, const at::Tensor& ids, Layout layout) {
  const Subject parent = make_subject(inner, ids.flatten().flip(0), layout);
  const at::Tensor rows = ids.numel() - 1 - make_ids(ids.sizes(), 0);
  return {parent.td.sub({rows}), [parent, rows] { return parent.behind().index({rows}); }};
}

Subject reshaped(std::string_view inner, const at::Tensor& ids, Layout layout) {
  const Subject source = make_subject(inner, ids.flatten(), layout);
  return {source.td.view(ids.sizes()), [source, shape = ids.sizes().vec()] { return source.behind().reshape(shape); }};
}

Subject permuted(std::string_view inner, const at::Tensor& ids, Layout layout) {
  const std::vector<int64_t> dims = reversed_dims(ids);
  const Subject source = make_subject(inner, ids.permute(dims), layout);
  return {source.td.permute(dims), [source, dims] { return source.behind().permute(dims); }};
}

Subject saved(const char* name, const at::Tensor& ids, Layout layout) {
  const auto folder = std::make_shared<TempDir>();
  return {record(ids, layout).to_saved(*folder / name), [folder, name] { return load(*folder / name); }, folder};
}

}  // namespace

at::Tensor make_ids(at::IntArrayRef shape, int64_t first) {
  return at::arange(first, first + c10::multiply_integers(shape), at::kLong).reshape(shape);
}

std::vector<std::pair<Key, at::Tensor>> leaves_for(const at::Tensor& ids, Layout layout) {
  if (layout == Layout::NoEntries) return {};
  std::vector<std::pair<Key, at::Tensor>> leaves;
  leaves.emplace_back("id", ids.clone(at::MemoryFormat::Contiguous));
  leaves.emplace_back("x", features(ids, {3}, at::kDouble));
  if (layout == Layout::Flat) return leaves;
  leaves.emplace_back(Key{"next", "odd"}, ids.remainder(2).eq(1).contiguous());
  leaves.emplace_back(Key{"next", "agents", "y"}, features(ids, {2, 2}, at::kInt));
  if (layout == Layout::Strided) {
    for (auto& [key, leaf] : leaves) leaf = with_gaps(leaf);
  }
  return leaves;
}

TensorDict record(const at::Tensor& ids, Layout layout) {
  const at::Tensor sorts = is_uneven(layout) ? ids.div(kSort, "floor") : at::Tensor();
  for (int64_t dim = 0; is_uneven(layout) && ids.numel() > 0 && dim < ids.dim(); ++dim) {
    if (sorts.equal(sorts.narrow(dim, 0, 1).expand_as(sorts))) continue;
    std::vector<TensorDict> members;
    for (const at::Tensor& row : ids.unbind(dim)) members.push_back(record(row, layout));
    return lazy_stack(members, dim);
  }
  const int64_t sort = is_uneven(layout) && ids.numel() > 0 ? sorts.max().item<int64_t>() : 0;
  TensorDict td({}, ids.sizes());
  for (const auto& [key, leaf] : leaves_for(ids, layout)) td.set(key, leaf);
  if (td.contains("next")) td.get_tensordict({"next", "agents"}).set_batch_size(extended(ids.sizes(), {2}));
  for (const auto& [key, leaf] : own_leaves(ids, layout, sort)) td.set(key, leaf);
  if (layout == Layout::OwnShapes)
    td.get_tensordict({"next", "team"}).set_batch_size(extended(ids.sizes(), {1 + sort}));
  return td;
}

std::string difference(const TensorDict& td, const at::Tensor& ids, Layout layout) {
  if (is_uneven(layout)) return difference(td, ids, layout, ids);
  if (td.batch_size() != ids.sizes()) return c10::str("batch size ", td.batch_size(), ", not ", ids.sizes());
  if (std::string found = leaf_difference(td, leaves_for(ids, layout)); !found.empty()) return found;
  if (td.contains("next") && td.get_tensordict({"next", "agents"}).batch_size() != extended(ids.sizes(), {2})) {
    return c10::str("another nested batch size: ", td);
  }
  return {};
}

std::string difference(const TensorDict& td, const at::Tensor& ids, Layout layout, const at::Tensor& like) {
  if (td.batch_size() != ids.sizes()) return c10::str("batch size ", td.batch_size(), ", not ", ids.sizes());
  if (ids.dim() > 0) {
    std::string found;
    for (int64_t i = 0; found.empty() && i < ids.size(0); ++i)
      found = difference(td.index({i}), ids[i], layout, like[i]);
    return found;
  }
  const int64_t sort = like.item<int64_t>() / kSort;
  auto leaves = leaves_for(ids, layout);
  std::ranges::move(own_leaves(ids, layout, sort), std::back_inserter(leaves));
  if (layout == Layout::OwnShapes && !td.get_tensordict({"next", "team"}).batch_size().equals({1 + sort})) {
    return c10::str("another nested batch size: ", td);
  }
  return leaf_difference(td, leaves);
}

Subject make_subject(std::string_view variant, const at::Tensor& ids, Layout layout) {
  if (variant == "lazy first") return lazy("plain", ids, layout, 0);
  if (variant == "lazy last") return lazy("plain", ids, layout, -1);
  if (variant == "lazy of lazy") return lazy("lazy last", ids, layout, 0);
  if (variant == "lazy of subs") return lazy("sub by tensor", ids, layout, -1);
  if (variant == "sub by integer") return sub_by_integer("plain", ids, layout);
  if (variant == "sub by tensor") return sub_by_tensor("plain", ids, layout);
  if (variant == "sub of lazy") return sub_by_integer("lazy last", ids, layout);
  if (variant == "sub of saved") return sub_by_tensor(is_uneven(layout) ? "saved folder" : "saved file", ids, layout);
  if (variant == "reshaped") return reshaped("plain", ids, layout);
  if (variant == "permuted") return permuted("plain", ids, layout);
  if (variant == "view of lazy") return permuted("lazy first", ids, layout);
  if (variant == "view of sub") return reshaped("sub by tensor", ids, layout);
  if (variant == "saved file") return saved("record.safetensors", ids, layout);
  if (variant == "saved folder") return saved("record", ids, layout);
  const TensorDict td = record(ids, layout);
  return {td, [same = td] { return same; }};
}

}  // namespace tensordict::testing
