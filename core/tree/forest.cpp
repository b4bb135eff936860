// Parts of a tree as forests, and forests joined.

#include <tensordict/core/ops.h>
#include <tensordict/core/tree/levels.h>
#include <tensordict/core/tree/state.h>

#include <c10/util/flat_hash_map.h>

#include <algorithm>

namespace tensordict {

using namespace detail;

namespace {

/// Lists a forest's nodes, which come depth first.
class ForestListing {
 public:
  explicit ForestListing(const Topology& topology) : topology_(topology) {}

  void start_tree() { path_.clear(); }
  void add(Row row) {
    while (!path_.empty() && Topology::row_of(ids_[path_.back()]) != topology_.parent(row)) path_.pop_back();
    parents_.push_back(path_.empty() ? -1 : path_.back());
    path_.push_back(std::ssize(ids_));
    ids_.push_back(topology_.id_of(row));
  }

  TensorDict gather(std::string_view op, const Tree& tree, const Keys& keys) const {
    const TreeState& state = TreeAccess::state(tree);
    for (const Key& key : keys) {
      if (state.source->find_nested(key) == nullptr) fail_missing(op, *state.source, key);
      if (key[0] != "parent" && key[0] != "id") continue;
      fail<KeyError>(op, ": a forest has its own ", quote(key[0]), "; pass keys that leave out the field of that name");
    }
    const at::Tensor ids = int64_tensor(ids_);
    TensorDict forest = tree.gather(ids, keys);
    forest.set_batch_size(ids.sizes());
    return forest.set("parent", int64_tensor(parents_)).set("id", ids);
  }

 private:
  const Topology& topology_;
  std::vector<NodeId> ids_;
  std::vector<int64_t> parents_;
  std::vector<int64_t> path_;  // to the last node
};

/// The children of a node that lie on some paths.
struct ChildrenOnPaths {
  std::size_t count = 0;
  Row any = kNoRow;
};

}  // namespace

TensorDict Tree::gather_subtrees(const at::Tensor& ids) const { return gather_subtrees(ids, keys()); }

TensorDict Tree::gather_subtrees(const at::Tensor& ids, const Keys& keys) const {
  const std::string_view op = "gather_subtrees";
  const Ids tops(op, ids, *state_);
  const Topology& topology = state_->topology;
  ForestListing listing(topology);
  for (const NodeId id : tops.list()) {
    listing.start_tree();
    const Row top = Topology::row_of(id);
    for (Row row = top; row != kNoRow; row = topology.next_within(top, row)) listing.add(row);
  }
  return listing.gather(op, *this, keys);
}

TensorDict Tree::gather_ancestors(const at::Tensor& ids) const { return gather_ancestors(ids, keys()); }

TensorDict Tree::gather_ancestors(const at::Tensor& ids, const Keys& keys) const {
  const std::string_view op = "gather_ancestors";
  const Ids ends(op, ids, *state_);
  const Topology& topology = state_->topology;
  ska::flat_hash_map<Row, ChildrenOnPaths> reached;
  for (const NodeId id : ends.list()) {
    Row row = Topology::row_of(id);
    for (bool is_new = reached.emplace(row, ChildrenOnPaths()).second; is_new && row != topology.root();) {
      const auto [above, was_absent] = reached.emplace(topology.parent(row), ChildrenOnPaths());
      above->second = {above->second.count + 1, row};
      std::tie(row, is_new) = std::pair(above->first, was_absent);
    }
  }
  ForestListing listing(topology);
  for (std::vector<Row> open(reached.empty() ? 0 : 1, topology.root()); !open.empty();) {
    const Row row = open.back();
    open.pop_back();
    listing.add(row);
    const auto [count, any] = reached[row];
    const std::size_t end = open.size() + count;
    for (Row child = count == 1 ? any : topology.first_child(row); open.size() < end;
         child = topology.next_sibling(child)) {
      if (reached.count(child) > 0) open.push_back(child);
    }
    std::reverse(open.end() - static_cast<int64_t>(count), open.end());
  }
  return listing.gather(op, *this, keys);
}

TensorDict cat_forests(c10::ArrayRef<TensorDict> forests) {
  if (forests.empty()) fail<ShapeError>("cat_forests: expected at least one forest");
  std::vector<int64_t> parents;
  for (std::size_t i = 0; i < forests.size(); ++i) {
    const int64_t first = std::ssize(parents);
    for (const int64_t parent : read_parents("cat_forests: forest " + std::to_string(i), forests[i])) {
      parents.push_back(parent < 0 ? -1 : first + parent);
    }
  }
  TensorDict joined = cat(forests);
  return joined.set("parent", int64_tensor(parents).to(joined.get("parent").device()));
}

}  // namespace tensordict
