#include <tensordict/core/support/dtype.h>
#include <tensordict/core/support/memory.h>
#include <tensordict/core/tree/state.h>

#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>

#include <ranges>

namespace tensordict::detail {
namespace {

double bytes_in_a_row(const PlainStorage& fields, std::size_t dims) {
  double bytes = 0;
  for (const auto& [name, field] : fields.entries()) {
    if (!field.is_leaf()) {
      bytes += bytes_in_a_row(*plain_child(field), dims);
    } else if (field.is_texts()) {
      bytes += static_cast<double>(kBytesPerText * row_bytes(Access::tensor(field), dims));
    } else if (field.tensor().is_cpu()) {
      bytes += static_cast<double>(row_bytes(field.tensor(), dims));
    }
  }
  return bytes;
}

void check_has_all(Context& context, const PlainStorage& fields, const Storage& value) {
  for (const auto& [name, field] : fields.entries()) {
    if (!has_entry(value, name)) {
      fail<KeyError>(context.at(name), " is a field of the tree, but the value lacks it; the value has ",
                     value.names().empty() ? "no keys" : list_names(value.names()));
    }
    if (field.is_leaf()) continue;
    if (const StoragePtr nested = value.child(name)) {
      const Context::Descent descent(context, name);
      check_has_all(context, *plain_child(field), *nested);
    }
  }
}

}  // namespace

TreeState::TreeState(std::string_view op, const Storage& sample, std::size_t dims, int64_t capacity, Topology shape)
    : topology(std::move(shape)) {
  if (capacity < 1 || capacity > kMaxNodes) {
    fail<TreeError>(op, ": n_nodes is ", capacity, ", but must be from 1 to ", kMaxNodes);
  }
  const PlainPtr fields = snapshot(sample);
  // Otherwise a tree made in inference mode could not be changed outside it.
  const c10::InferenceMode ordinary(false);
  try {
    const double bytes = (bytes_in_a_row(*fields, dims) + Topology::bytes_in_a_row()) * static_cast<double>(capacity);
    if (bytes > kBytesWorthChecking) check_memory(bytes);
    source = map_leaves(
        *fields, replace_prefix(sample.batch(), dims, {capacity}),
        [&](const at::Tensor& leaf) {
          const Shape sizes = replace_prefix(leaf.sizes(), dims, {capacity});
          at::Tensor field = is_text(leaf) ? empty_texts(sizes) : at::empty(sizes, leaf.options());
          if (is_raw(field)) advise_huge_pages(field);
          return field;
        },
        [&] { return spliced_origins(sample.batch().size(), 0, dims, 1); });
    topology.reserve(capacity);
  } catch (const std::exception& error) {
    fail<TreeError>(op, ": cannot make room for ", capacity, " nodes: ", plain_message(error));
  }
  source->give_to_tree();
  has_integer_field = std::ranges::any_of(source->entries(),
                                          [](const auto& field) { return canonical_integer(field.name).has_value(); });
}

void TreeState::refuse(std::string_view op, NodeId id) const {
  if (id == kNoNode) fail<TreeError>(op, ": id -1 is kNoNode, the root's parent and the padding, which is not a node");
  const bool erased = id >= 0 && (id & kRowMask) < topology.rows_touched() &&
                      id >> 32 < int64_t{topology.generation(Topology::row_of(id))};
  fail<TreeError>(op, ": node ", id, erased ? " has been erased" : " is not in this tree");
}

void TreeState::check_complete(Context& context, const Storage& value) const {
  const at::IntArrayRef batch = value.batch();
  const std::size_t dims = node_batch().size();
  if (batch.size() < dims || batch.slice(batch.size() - dims) != node_batch()) {
    fail<ShapeError>(context.op(), ": the value has batch size ", batch, ", but a node has ", node_batch());
  }
  check_has_all(context, *source, value);
}

void TreeState::check_room(std::string_view op, int64_t count) const {
  if (count <= capacity() - topology.size()) return;
  fail<TreeError>(op, ": the tree is full: it holds ", topology.size(), " of ", capacity(), " nodes and ", count,
                  " more must fit; call reserve, or erase some");
}

Ids::Ids(std::string_view op, const at::Tensor& ids, std::string_view what) : tensor_(ids) {
  if (!ids.defined() || ids.scalar_type() != at::kLong) {
    fail<TypeError>(op, ": the ", what, " are ", ids.defined() ? dtype_name(ids.scalar_type()) : "undefined",
                    ", not int64");
  }
  if (!is_raw(ids)) {
    if (ids.is_meta() || ids.is_nested() || ids.layout() != at::kStrided) {
      fail<TypeError>(op, ": the ", what, " must be a dense tensor with values");
    }
    tensor_ = as_raw(ids);
  }
  list_ = {static_cast<const NodeId*>(tensor_.const_data_ptr()), static_cast<std::size_t>(tensor_.numel())};
}

Ids::Ids(std::string_view op, const at::Tensor& ids, const TreeState& state) : Ids(op, ids) {
  const auto plain = static_cast<std::uint64_t>(state.topology.plain_ids());
  for (const NodeId id : list_) {
    if (static_cast<std::uint64_t>(id) >= plain) state.row(op, id);
  }
}

at::Tensor Ids::row_tensor() const {
  at::Tensor rows = allocate({std::ssize(list_)}, at::kLong);
  std::ranges::transform(list_, rows.mutable_data_ptr<int64_t>(), Topology::row_of);
  return rows;
}

BatchIndex Ids::index(const TreeState& state) const {
  if (shape().empty()) return state.index_of(Topology::row_of(list_[0]));
  const at::Tensor rows = row_tensor();
  return BatchIndex(state.source->batch(), {BatchIndex::Step::pick(shape().size() == 1 ? rows : rows.view(shape()))});
}

NewNodes::~NewNodes() {
  for (const Row row : std::views::reverse(rows_)) state_.topology.erase(row);
}

Row NewNodes::add(Row parent, const Label& label) {
  Topology& topology = state_.topology;
  if ((!label.is_integer() || state_.has_integer_field) && state_.source->find(label.str()) != nullptr) {
    fail<TreeError>(op_, ": a child cannot be labelled ", quote(label.str()), ", which is a field of the tree");
  }
  if (topology.find_child(parent, label) != kNoRow) {
    fail<TreeError>(op_, ": node ", topology.id_of(parent), " already has a child labelled ", quote(label.str()));
  }
  state_.check_room(op_, 1);
  return rows_.emplace_back(topology.add(parent, label));
}

at::Tensor int64_tensor(c10::ArrayRef<int64_t> numbers) {
  at::Tensor tensor = allocate({std::ssize(numbers)}, at::kLong);
  std::ranges::copy(numbers, tensor.mutable_data_ptr<int64_t>());
  return tensor;
}

}  // namespace tensordict::detail
