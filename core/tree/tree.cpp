// Making a tree, asking about its structure and changing it.

#include <tensordict/core/tree/state.h>

#include <ATen/ExpandUtils.h>
#include <ATen/ops/scalar_tensor.h>

namespace tensordict {

using namespace detail;

namespace {

void write_node(Transaction& tx, TreeState& state, Row row, const Storage& value) {
  const BatchIndex index = state.index_of(row);
  write_rows(tx, *state.source, index, value, false);
  tx.commit();
}

/// Copies the rows that have ever been used into a source with the same fields.
void copy_rows(const TreeState& from, const PlainPtr& to) {
  const at::indexing::Slice used(0, from.topology.rows_touched());
  wrap(to).index_put_({used}, wrap(from.source).index({used}));
}

Tree copy_tree(std::string_view op, const TreeState& state, const TensorDict& sample) {
  auto copy = std::make_shared<TreeState>(op, storage_of(sample), 1, state.capacity(), state.topology);
  copy_rows(state, copy->source);
  return TreeAccess::tree(std::move(copy));
}

template <class Predicate>
at::Tensor ids_within(const Topology& topology, Row top, Predicate is_wanted) {
  std::vector<NodeId> ids;
  for (Row row = top; row != kNoRow; row = topology.next_within(top, row)) {
    if (is_wanted(row)) ids.push_back(topology.id_of(row));
  }
  return int64_tensor(ids);
}

}  // namespace

Tree::Tree(const TensorDict& root, int64_t n_nodes) {
  const PlainPtr value = as_plain_or_snapshot(root);
  state_ = std::make_shared<TreeState>("Tree", *value, 0, n_nodes);
  Transaction tx("Tree");
  write_node(tx, *state_, state_->topology.root(), *value);
}

Node Tree::root() const { return TreeAccess::node(*this, state_->topology.id_of(state_->topology.root())); }

Node Tree::node(NodeId id) const {
  state_->row("node", id);
  return TreeAccess::node(*this, id);
}

int64_t Tree::size() const { return state_->topology.size(); }

int64_t Tree::capacity() const { return state_->capacity(); }

at::IntArrayRef Tree::batch_size() const { return state_->node_batch(); }

Keys Tree::keys(Scope scope) const { return wrap(state_->source).keys(scope); }

bool Tree::contains(NodeId id) const { return state_->topology.contains(id); }

NodeId Tree::parent(NodeId id) const {
  return state_->topology.id_of(state_->topology.parent(state_->row("parent", id)));
}

std::vector<NodeId> Tree::children(NodeId id) const {
  const Topology& topology = state_->topology;
  std::vector<NodeId> ids;
  for (Row row = topology.first_child(state_->row("children", id)); row != kNoRow; row = topology.next_sibling(row)) {
    ids.push_back(topology.id_of(row));
  }
  return ids;
}

NodeId Tree::find_child(NodeId parent, const Label& label) const {
  return state_->topology.id_of(state_->topology.find_child(state_->row("find_child", parent), label));
}

bool Tree::is_leaf(NodeId id) const { return state_->topology.first_child(state_->row("is_leaf", id)) == kNoRow; }

int64_t Tree::depth(NodeId id) const { return state_->topology.depth(state_->row("depth", id)); }

std::optional<Label> Tree::label(NodeId id) const {
  const Row row = state_->row("label", id);
  if (row == state_->topology.root()) return std::nullopt;
  return state_->topology.label(row);
}

at::Tensor Tree::labels(const at::Tensor& ids, int64_t fill) const {
  const Topology& topology = state_->topology;
  const Ids nodes("labels", ids);
  at::Tensor result = allocate(nodes.shape(), at::kLong);
  std::ranges::transform(nodes.list(), result.mutable_data_ptr<int64_t>(), [&](NodeId id) {
    if (id == kNoNode) return fill;
    const Row row = state_->row("labels", id);
    if (row == topology.root()) return fill;
    if (topology.packed_label(row).sort != PackedLabel::kInteger) {
      fail<TypeError>("labels: node ", id, " is labelled ", quote(topology.label(row).str()), ", not by an integer");
    }
    return topology.packed_label(row).code;
  });
  return result;
}

at::Tensor Tree::nodes() const { return nodes(root().id()); }

at::Tensor Tree::nodes(NodeId top) const {
  return ids_within(state_->topology, state_->row("nodes", top), [](Row /*row*/) { return true; });
}

at::Tensor Tree::leaves() const { return leaves(root().id()); }

at::Tensor Tree::leaves(NodeId top) const {
  const Topology& topology = state_->topology;
  return ids_within(topology, state_->row("leaves", top), [&](Row row) { return topology.first_child(row) == kNoRow; });
}

NodeId Tree::add_child(NodeId parent, const Label& label, const TensorDict& value) {
  Transaction tx("add_child");
  state_->check_complete(tx, storage_of(value));
  NewNodes added(tx.op(), *state_);
  const Row row = added.add(state_->row(tx.op(), parent), label);
  write_node(tx, *state_, row, storage_of(value));
  added.keep();
  return state_->topology.id_of(row);
}

at::Tensor Tree::add_children(const at::Tensor& parents, const at::Tensor& labels, const TensorDict& values) {
  Transaction tx("add_children");
  Ids above(tx.op(), parents, *state_);
  Ids names(tx.op(), labels, "labels");
  if (above.shape() != names.shape()) {
    if (!at::are_expandable(above.shape(), names.shape())) {
      fail<ShapeError>(tx.op(), ": parents of shape ", above.shape(), " and labels of shape ", names.shape(),
                       " do not broadcast");
    }
    const Shape shape = at::infer_size_dimvector(above.shape(), names.shape());
    above = Ids(tx.op(), above.tensor().expand(shape));
    names = Ids(tx.op(), names.tensor().expand(shape));
  }
  state_->check_complete(tx, storage_of(values));
  state_->check_room(tx.op(), std::ssize(above.list()));

  NewNodes added(tx.op(), *state_);
  at::Tensor ids = allocate(above.shape(), at::kLong);
  auto* id = ids.mutable_data_ptr<NodeId>();
  for (std::size_t i = 0; i < above.list().size(); ++i) {
    id[i] = state_->topology.id_of(added.add(Topology::row_of(above.list()[i]), names.list()[i]));
  }
  const BatchIndex index = Ids(tx.op(), ids).index(*state_);
  write_rows(tx, *state_->source, index, storage_of(values), false);
  tx.commit();
  added.keep();
  return ids;
}

at::Tensor Tree::add_children(NodeId parent, const at::Tensor& labels, const TensorDict& values) {
  return add_children(at::scalar_tensor(parent, at::kLong), labels, values);
}

void Tree::erase(NodeId id) {
  const Row row = state_->row("erase", id);
  if (row == state_->topology.root())
    fail<TreeError>("erase: the root cannot be erased; erase its children, or reroot");
  state_->topology.erase(row);
}

void Tree::reroot(NodeId id) { state_->topology.reroot(state_->row("reroot", id)); }

void Tree::reserve(int64_t n_nodes) {
  if (n_nodes >= 0 && n_nodes <= capacity()) return;
  TreeState larger("reserve", *state_->source, 1, n_nodes, state_->topology);
  copy_rows(*state_, larger.source);
  state_->source->take_leaves(*larger.source);
  state_->topology = std::move(larger.topology);
}

Tree Tree::clone() const { return copy_tree("clone", *state_, wrap(state_->source)); }

Tree Tree::to(at::Device device) const {
  return copy_tree("to", *state_, wrap(state_->source).index({at::indexing::Slice(0, 1)}).to(device));
}

}  // namespace tensordict
