// Reaching nodes and fields by path.

#include <tensordict/core/storage/derived.h>
#include <tensordict/core/support/dtype.h>
#include <tensordict/core/tree/state.h>

#include <ATen/ops/stack.h>

namespace tensordict {

using namespace detail;

namespace {

using Reached = Topology::Reached;

/// How far the first `limit` names of a path lead through children.
Reached follow(const Topology& topology, Row row, const Key& path, std::size_t limit) {
  return topology.follow(row, {path.begin(), limit});
}

Key part_of(const Key& path, std::size_t from, std::size_t to) {
  return std::vector<std::string>(path.begin() + from, path.begin() + to);
}

[[noreturn]] void fail_no_child(std::string_view op, const TreeState& state, const Key& path, Reached reached) {
  const Topology& topology = state.topology;
  std::vector<std::string> labels;
  for (Row row = topology.first_child(reached.row); row != kNoRow; row = topology.next_sibling(row)) {
    labels.push_back(topology.label(row).str());
  }
  fail<TreeError>(op, ": ", quote_key(path), " needs a child ", quote(path[reached.names]), " of ",
                  reached.names == 0 ? "this node" : quote_key(part_of(path, 0, reached.names)),
                  labels.empty() ? ", which has no children" : ", whose children are " + list_names(labels));
}

/// Explains why `path`, which names no tensor field, does not.
[[noreturn]] void fail_no_field(std::string_view op, const TreeState& state, Row start, const Key& path) {
  const Reached reached = follow(state.topology, start, path, path.size());
  if (reached.names == path.size()) fail<TypeError>(op, ": ", quote_key(path), " is a node, not a field");
  if (const Value* field = state.source->find_nested(path, reached.names)) {
    fail<TypeError>(op, ": ", quote_key(path),
                    field->is_texts() ? " holds texts; use get_texts" : " is a nested tensordict, not a tensor");
  }
  if (reached.names + 1 < path.size() && state.source->find(path[reached.names]) == nullptr) {
    fail_no_child(op, state, path, reached);
  }
  fail_missing(op, *state.source, part_of(path, reached.names, path.size()));
}

struct Cell {
  const at::Tensor* field;
  Row row;
};

Cell find_cell(std::string_view op, const TreeState& state, Row start, const Key& path) {
  const Reached reached = follow(state.topology, start, path, path.size() - 1);
  const Value* field = state.source->find_nested(path, reached.names);
  if (field == nullptr || !field->is_tensor()) fail_no_field(op, state, start, path);
  return {&Access::tensor(*field), reached.row};
}

at::Tensor stack_cells(std::string_view op, const TreeState& state, Row start, const Keys& paths) {
  std::vector<Cell> cells;
  for (const Key& path : paths) cells.push_back(find_cell(op, state, start, path));
  const at::Tensor& first = *cells[0].field;
  std::vector<at::Tensor> items;
  items.reserve(cells.size());
  for (std::size_t i = 0; i < cells.size(); ++i) {
    const at::Tensor& field = *cells[i].field;
    const auto both = [&] {
      const auto describe = [&](std::size_t place, const at::Tensor& leaf) {
        return c10::str(quote_key(paths[place]), " is ", dtype_name(leaf.scalar_type()), " ", leaf.sizes().slice(1),
                        " on ", leaf.device());
      };
      return c10::str(op, ": ", describe(0, first), ", but ", describe(i, field));
    };
    if (field.sizes() != first.sizes()) fail<ShapeError>(both());
    if (field.dtype() != first.dtype() || field.device() != first.device()) fail<TypeError>(both());
    items.push_back(field.select(0, cells[i].row));
  }
  return at::stack(items).detach();
}

/// Sets nodes from a nested tensordict, all or none.
class Graft {
 public:
  Graft(std::string_view op, TreeState& state) : tx_(op), state_(state), added_(op, state) {}

  /// The nested tensordicts of `value` that are not fields are children.
  void set_node(Row row, const PlainStorage& value) {
    const PlainPtr fields = make_plain(value.batch());
    for (const auto& [name, entry] : value.entries()) {
      if (!is_child(name, entry)) fields->append(name, entry.is_leaf() ? entry : wrap(snapshot(*plain_child(entry))));
    }
    state_.check_complete(tx_, *fields);
    write_rows(tx_, *state_.source, tx_.keep(state_.index_of(row)), *fields, false);
    for (const auto& [name, entry] : value.entries()) {
      if (is_child(name, entry)) set_child(row, name, *plain_child(entry));
    }
  }

  void set_child(Row parent, const std::string& name, const PlainStorage& value) {
    const Row existing = state_.topology.find_child(parent, name);
    const Context::Descent descent(tx_, name);
    set_node(existing != kNoRow ? existing : added_.add(parent, name), value);
  }

  void commit() {
    tx_.commit();
    added_.keep();
  }

 private:
  bool is_child(const std::string& name, const Value& entry) const {
    return !entry.is_leaf() && state_.source->find(name) == nullptr;
  }

  Transaction tx_;
  TreeState& state_;
  NewNodes added_;
};

}  // namespace

TensorDict Node::tensordict() const {
  const TreeState& state = TreeAccess::state(tree_);
  return wrap(make_sub(state.source, state.index_of(state.row("tensordict", id_)),
                       [tree = tree_, id = id_] { TreeAccess::state(tree).row("a node's tensordict", id); }));
}

at::Tensor Node::get(const Key& path) const {
  const TreeState& state = TreeAccess::state(tree_);
  const Cell cell = find_cell("get", state, state.row("get", id_), path);
  return cell.field->select(0, cell.row);
}

std::vector<std::string> Node::get_texts(const Key& path) const {
  const TreeState& state = TreeAccess::state(tree_);
  const Reached reached = follow(state.topology, state.row("get_texts", id_), path, path.size() - 1);
  if (reached.names + 1 < path.size() && state.source->find(path[reached.names]) == nullptr) {
    fail_no_child("get_texts", state, path, reached);
  }
  return Node(tree_, state.topology.id_of(reached.row))
      .tensordict()
      .get_texts(part_of(path, reached.names, path.size()));
}

at::Tensor Node::get_multiple_items(const Keys& paths) const {
  const std::string_view op = "get_multiple_items";
  const TreeState& state = TreeAccess::state(tree_);
  const Row start = state.row(op, id_);
  if (paths.empty()) fail<KeyError>(op, ": needs at least one path");
  c10::SmallVector<int64_t, 128> rows;
  rows.resize_for_overwrite(paths.size());
  const at::Tensor& field = *find_cell(op, state, start, paths[0]).field;
  int64_t* row = rows.data();
  // Most paths end in the same short name, which then need not be looked up again.
  const std::string& name = paths[0].back();
  const Value* named = name.size() <= PackedLabel::kLongest ? state.source->find(name) : nullptr;
  const bool is_short = named != nullptr && named->is_leaf() && &Access::tensor(*named) == &field;
  const PackedLabel ending = is_short ? PackedLabel::of_short(name) : PackedLabel();
  for (const Key& path : paths) {
    const Reached reached = follow(state.topology, start, path, path.size() - 1);
    const bool ends_alike = is_short && reached.names + 1 == path.size() && path.back().size() == name.size() &&
                            PackedLabel::of_short(path.back()) == ending;
    if (!ends_alike) {
      const Value* other = state.source->find_nested(path, reached.names);
      if (other == nullptr || !other->is_leaf() || &Access::tensor(*other) != &field)
        return stack_cells(op, state, start, paths);
    }
    *row++ = reached.row;
  }
  if (!is_raw(field)) return field.detach().index_select(0, int64_tensor(rows).to(field.device()));
  at::Tensor result = allocate(replace_prefix(field.sizes(), 1, {std::ssize(rows)}), field.scalar_type());
  gather_rows(static_cast<std::byte*>(result.mutable_data_ptr()), bytes_of(field), row_bytes(field, 1),
              {rows.data(), std::ssize(rows)});
  return result;
}

Node Node::child(const Key& path) const {
  const TreeState& state = TreeAccess::state(tree_);
  const Reached reached = follow(state.topology, state.row("child", id_), path, path.size());
  if (reached.names < path.size()) fail_no_child("child", state, path, reached);
  return {tree_, state.topology.id_of(reached.row)};
}

bool Node::contains(const Key& path) const {
  const TreeState& state = TreeAccess::state(tree_);
  const Reached reached = follow(state.topology, state.row("contains", id_), path, path.size());
  return reached.names == path.size() || state.source->find_nested(path, reached.names) != nullptr;
}

void Node::set(const Key& path, const Value& value) const {
  const std::string_view op = "set";
  TreeState& state = TreeAccess::state(tree_);
  const Reached reached = follow(state.topology, state.row(op, id_), path, path.size() - 1);
  const bool last = reached.names + 1 == path.size();
  const Value* field = state.source->find(path[reached.names]);
  if (field == nullptr && !last) fail_no_child(op, state, path, reached);
  if (last && !value.is_leaf() && (field == nullptr || field->is_leaf())) {
    Graft graft(op, state);
    graft.set_child(reached.row, path.back(), *as_plain_or_snapshot(value.tensordict()));
    return graft.commit();
  }
  if (last && state.topology.find_child(reached.row, path.back()) != kNoRow) {
    fail<TypeError>(op, ": ", quote_key(path), " is a node, so it takes a tensordict, not a tensor");
  }
  Node(tree_, state.topology.id_of(reached.row)).tensordict().set(part_of(path, reached.names, path.size()), value);
}

void Node::apply_(const TensorDict::UnaryFunction& function) const {
  const at::Tensor ids = tree_.nodes(id_);
  TensorDict values = tree_.gather(ids);
  values.apply_([&](const at::Tensor& field) {
    const at::Tensor result = function(field);
    return result.defined() ? result.detach() : result;
  });
  tree().scatter_(ids, values);
}

TensorDict Node::to_nested() const {
  const TreeState& state = TreeAccess::state(tree_);
  const Topology& topology = state.topology;
  const Row top = state.row("to_nested", id_);
  const std::size_t deepest = kMaxNesting - state.source->height();
  std::vector<PlainPtr> ancestors;
  for (Row row = top; row != kNoRow; row = topology.next_within(top, row)) {
    ancestors.resize(topology.depth(row) - topology.depth(top));
    if (ancestors.size() > deepest) {
      fail<TreeError>("to_nested: this subtree is too deep for a tensordict, which nests at most ", kMaxNesting,
                      " levels; use gather");
    }
    PlainPtr level = map_leaves(
        *state.source, state.node_batch(),
        [&](const at::Tensor& field) { return clone_leaf(field.detach().select(0, row)); },
        [&] { return spliced_origins(state.source->batch().size(), 0, 1, 0); });
    if (row != top) ancestors.back()->append(topology.label(row).str(), wrap(level));
    ancestors.push_back(std::move(level));
  }
  return wrap(ancestors.front());
}

Value NodeProxy::value() const {
  const Tree tree = owner_.tree();
  const TreeState& state = TreeAccess::state(tree);
  const Reached reached = follow(state.topology, state.row("get", owner_.id()), path_, path_.size());
  const TensorDict fields = tree.node(state.topology.id_of(reached.row));
  if (reached.names == path_.size()) return fields;
  if (state.source->find(path_[reached.names]) == nullptr) fail_no_child("get", state, path_, reached);
  return fields[part_of(path_, reached.names, path_.size())];
}

Node make_tree(const TensorDict& td, int64_t n_nodes) {
  const PlainPtr nested = as_plain_or_snapshot(td);
  const PlainPtr fields = make_plain_like(*nested);
  for (const auto& [name, value] : nested->entries()) {
    if (value.is_leaf()) fields->append(name, value);
  }
  auto state = std::make_shared<TreeState>("make_tree", *fields, 0, n_nodes);
  Graft graft("make_tree", *state);
  graft.set_node(state->topology.root(), *nested);
  graft.commit();
  return TreeAccess::tree(state).root();
}

}  // namespace tensordict
