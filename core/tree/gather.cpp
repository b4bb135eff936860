// Copying nodes out of a tree.

#include <tensordict/core/storage/uneven.h>
#include <tensordict/core/tree/state.h>

#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <cstring>

namespace tensordict {

using namespace detail;

namespace {

PlainPtr chosen_fields(std::string_view op, const TreeState& state, const Keys& keys) {
  for (const Key& key : keys) {
    if (state.source->find_nested(key) == nullptr) fail_missing(op, *state.source, key);
  }
  return as_plain_or_snapshot(wrap(state.source).select(keys));
}

/// Lets the first rows of all fields load at once, while the results are being allocated.
void prefetch(const PlainStorage& fields, const Ids& ids) {
  for (const auto& entry : fields.entries()) {
    const at::Tensor& field = Access::tensor(entry.value);
    if (!entry.value.is_leaf()) {
      prefetch(*plain_child(entry.value), ids);
    } else if (is_raw(field)) {
      prefetch_rows(bytes_of(field), row_bytes(field, 1), ids.rows());
    }
  }
}

/// Gathers field by field: with the row kernel where it applies, and otherwise with ATen.
class Gatherer {
 public:
  explicit Gatherer(const Ids& ids) : ids_(ids) {}

  PlainPtr run(const PlainStorage& fields) {
    if (fields.entries().size() > 1) prefetch(fields, ids_);
    return level(fields);
  }

 private:
  PlainPtr level(const PlainStorage& fields) {
    PlainPtr result = make_plain(replace_prefix(fields.batch(), 1, ids_.shape()), fields.device());
    result->carry_names_of(fields, 1, ids_.shape(), nullptr);
    result->reserve(fields.entries().size());
    for (const auto& [name, field] : fields.entries()) {
      result->append(name, field.is_leaf() ? Value(leaf(Access::tensor(field))) : wrap(level(*plain_child(field))));
    }
    return result;
  }

  at::Tensor leaf(const at::Tensor& field) {
    const Shape sizes = replace_prefix(field.sizes(), 1, ids_.shape());
    if (is_raw(field)) {
      at::Tensor result = allocate(sizes, field.scalar_type());
      gather_rows(static_cast<std::byte*>(result.mutable_data_ptr()), bytes_of(field), row_bytes(field, 1),
                  ids_.rows());
      return result;
    }
    if (is_text(field)) return arrange_texts(field, [&](const at::Tensor& positions) { return leaf(positions); });
    if (!rows_.defined() || rows_.device() != field.device()) rows_ = ids_.row_tensor().to(field.device());
    return field.detach().index_select(0, rows_).view(sizes);
  }

  const Ids& ids_;
  at::Tensor rows_;
};

/// The copies that fill `out`, if the row kernel can make them all and nothing is wrong.
class DirectGather {
 public:
  DirectGather(const PlainStorage& source, const Ids& ids) : source_(source), ids_(ids) {}

  bool try_into(const PlainStorage& out) {
    const bool all_fit = visit_pairs(out, source_, [&](const at::Tensor& leaf, const at::Tensor& field) {
      if (!fits(leaf, field)) return false;
      prefetch_rows(bytes_of(field), row_bytes(field, 1), ids_.rows());
      return true;
    });
    if (!all_fit) return false;
    return visit_pairs(out, source_, [&](const at::Tensor& leaf, const at::Tensor& field) {
      gather_rows(bytes_for_writing(leaf), bytes_of(field), row_bytes(field, 1), ids_.rows());
      return true;
    });
  }

 private:
  template <class Visitor>
  static bool visit_pairs(const PlainStorage& out, const PlainStorage& fields, const Visitor& visit) {
    return std::ranges::all_of(out.entries(), [&](const Entry& entry) {
      const Value* field = fields.find(entry.name);
      if (field == nullptr || field->is_leaf() != entry.value.is_leaf()) return false;
      return field->is_leaf() ? visit(Access::tensor(entry.value), Access::tensor(*field))
                              : visit_pairs(*plain_child(entry.value), *plain_child(*field), visit);
    });
  }

  static bool is_in(const at::Tensor& leaf, const PlainStorage& fields) {
    return std::ranges::any_of(fields.entries(), [&](const Entry& entry) {
      return entry.value.is_leaf() ? leaf.is_alias_of(Access::tensor(entry.value))
                                   : is_in(leaf, *plain_child(entry.value));
    });
  }

  bool fits(const at::Tensor& leaf, const at::Tensor& field) const {
    return is_raw(leaf) && is_raw(field) && leaf.dtype() == field.dtype() &&
           (!leaf.is_inference() || c10::InferenceMode::is_enabled()) && starts_with(leaf.sizes(), ids_.shape()) &&
           leaf.sizes().slice(ids_.shape().size()) == field.sizes().slice(1) && !Extent(leaf).overlaps(ids_extent_) &&
           (leaf.storage().use_count() == 1 || !is_in(leaf, source_));
  }

  const PlainStorage& source_;
  const Ids& ids_;
  Extent ids_extent_{ids_.tensor()};
};

void zero_padding(const at::Tensor& leaf, const at::Tensor& mask) {
  if (leaf.numel() == 0) return;
  if (is_text(leaf)) {
    const BatchIndex gaps = BatchIndex::parse("gather", mask.sizes(), {mask.logical_not()});
    return gaps.write(leaf, empty_texts(replace_prefix(leaf.sizes(), mask.dim(), gaps.shape())));
  }
  if (!is_raw(leaf)) {
    const Shape sizes = concat(mask.sizes(), Shape(leaf.dim() - mask.dim(), 1));
    leaf.masked_fill_(mask.logical_not().view(sizes).to(leaf.device()), 0);
    return;
  }
  const int64_t width = row_bytes(leaf, mask.dim());
  std::byte* bytes = bytes_for_writing(leaf);
  const bool* first = mask.const_data_ptr<bool>();
  const bool* last = first + mask.numel();
  for (const bool* gap = std::find(first, last, false); gap != last;) {
    const bool* after = std::find(gap, last, true);
    std::memset(bytes + (gap - first) * width, 0, (after - gap) * width);
    gap = std::find(after, last, false);
  }
}

/// `length(row)` is the length of a node's list, and `write(row, ids)` writes it.
template <class Length, class Write>
PaddedNodes gather_lists(std::string_view op, const TreeState& state, const PlainStorage& fields, const at::Tensor& ids,
                         Length length, Write write) {
  const Ids owners(op, ids, state);
  int64_t longest = 0;
  for (const NodeId id : owners.list()) longest = std::max(longest, length(Topology::row_of(id)));
  const Shape shape = concat(owners.shape(), {longest});
  const at::Tensor padded = allocate(shape, at::kLong);
  const at::Tensor mask = allocate(shape, at::kBool);
  auto* members = padded.mutable_data_ptr<NodeId>();
  auto* present = mask.mutable_data_ptr<bool>();
  const int64_t count = padded.numel();
  std::fill_n(members, count, kNoNode);
  for (int64_t i = 0; i < std::ssize(owners.list()); ++i)
    write(Topology::row_of(owners.list()[i]), members + i * longest);

  // The root stands in for the padding while the values are gathered.
  const NodeId root = state.topology.id_of(state.topology.root());
  for (int64_t i = 0; i < count; ++i) {
    present[i] = members[i] != kNoNode;
    if (!present[i]) members[i] = root;
  }
  const TensorDict values = wrap(Gatherer(Ids(op, padded)).run(fields));
  for (int64_t i = 0; i < count; ++i) members[i] = present[i] ? members[i] : kNoNode;
  for (const Value& leaf : values.values(Scope::Leaves)) zero_padding(Access::tensor(leaf), mask);
  return {values, mask, padded};
}

PaddedNodes paths_of(const TreeState& state, const PlainStorage& fields, const at::Tensor& ids,
                     int64_t most = kMaxNodes) {
  if (most < 1) fail<IndexError>("gather_paths: a path has at least 1 node, but at most ", most, " are asked for");
  const Topology& topology = state.topology;
  const auto length = [&](Row row) { return std::min<int64_t>(topology.depth(row) + 1, most); };
  return gather_lists("gather_paths", state, fields, ids, length, [&](Row row, NodeId* path) {
    for (NodeId* end = path + length(row); end != path; row = topology.parent(row)) *--end = topology.id_of(row);
  });
}

PaddedNodes children_of(const TreeState& state, const PlainStorage& fields, const at::Tensor& ids) {
  const Topology& topology = state.topology;
  const auto length = [&](Row row) {
    int64_t count = 0;
    for (row = topology.first_child(row); row != kNoRow; row = topology.next_sibling(row)) ++count;
    return count;
  };
  return gather_lists("gather_children", state, fields, ids, length, [&](Row row, NodeId* list) {
    for (row = topology.first_child(row); row != kNoRow; row = topology.next_sibling(row))
      *list++ = topology.id_of(row);
  });
}

}  // namespace

TensorDict Tree::gather(const at::Tensor& ids) const {
  return wrap(Gatherer(Ids("gather", ids, *state_)).run(*state_->source));
}

TensorDict Tree::gather(const at::Tensor& ids, const Keys& keys) const {
  return wrap(Gatherer(Ids("gather", ids, *state_)).run(*chosen_fields("gather", *state_, keys)));
}

TensorDict Tree::gather_out(TensorDict out, const at::Tensor& ids) const {
  const std::string_view op = "gather_out";
  const Ids nodes(op, ids, *state_);
  const at::IntArrayRef batch = out.batch_size();
  if (!starts_with(batch, nodes.shape()) || batch.slice(nodes.shape().size()) != batch_size()) {
    fail<ShapeError>(op, ": out has batch size ", batch, ", but the nodes have ", concat(nodes.shape(), batch_size()));
  }
  const PlainStorage* plain = as_plain(storage_of(out));
  if (plain != nullptr && DirectGather(*state_->source, nodes).try_into(*plain)) return out;

  // This way serves every kind and device, reads before it writes, and names what is wrong.
  Keys wanted;
  for_each_part(out, [&](c10::ArrayRef<TensorDict> part) {
    std::ranges::move(part[0].keys(Scope::Leaves), std::back_inserter(wanted));
  });
  const TensorDict values = wrap(Gatherer(nodes).run(*chosen_fields(op, *state_, wanted)));
  Transaction tx(op, storage_of(out));
  for_each_part({out, values}, [&](c10::ArrayRef<TensorDict> pair) {
    const TensorDict own = pair[1].select(pair[0].keys(Scope::Leaves));
    write_rows(tx, storage_of(pair[0]), tx.keep(BatchIndex(own.batch_size())), storage_of(own), false);
  });
  tx.commit();
  return out;
}

PaddedNodes Tree::gather_paths(const at::Tensor& ids) const { return paths_of(*state_, *state_->source, ids); }

PaddedNodes Tree::gather_paths(const at::Tensor& ids, const Keys& keys) const {
  return paths_of(*state_, *chosen_fields("gather_paths", *state_, keys), ids);
}

PaddedNodes Tree::gather_paths(const at::Tensor& ids, const Keys& keys, int64_t most) const {
  return paths_of(*state_, *chosen_fields("gather_paths", *state_, keys), ids, most);
}

PaddedNodes Tree::gather_children(const at::Tensor& ids) const { return children_of(*state_, *state_->source, ids); }

PaddedNodes Tree::gather_children(const at::Tensor& ids, const Keys& keys) const {
  return children_of(*state_, *chosen_fields("gather_children", *state_, keys), ids);
}

}  // namespace tensordict
