#pragma once

#include <tensordict/core/tensordict.h>

#include <concepts>
#include <cstdint>
#include <filesystem>
#include <iosfwd>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace tensordict {

class Node;

namespace detail {
struct TreeState;
struct TreeAccess;
class NodeProxy;
}  // namespace detail

/// Names a node for as long as it is in its tree, also across `reserve`, `save` and `load_tree`. The id of an erased
/// node is refused. An id from another tree is safe to pass, but may name some other node.
using NodeId = int64_t;

/// The root's parent, and the padding in tensors of ids. It is not a node: gathering or scattering it throws.
inline constexpr NodeId kNoNode = -1;

/// What tells a child from its siblings: a name or an integer. The name `"7"` is the integer 7.
class Label {
 public:
  template <std::integral Integer>
  Label(Integer number) : number_(static_cast<int64_t>(number)) {}
  /// An empty name throws KeyError.
  Label(std::string_view name);
  Label(const char* name) : Label(std::string_view(name)) {}
  Label(const std::string& name) : Label(std::string_view(name)) {}

  bool is_integer() const { return name_.empty(); }
  /// Throws TypeError for a name.
  int64_t integer() const;
  /// The name, or the integer in decimal, as it appears in a path.
  std::string str() const { return is_integer() ? std::to_string(number_) : name_; }

  friend bool operator==(const Label&, const Label&) = default;

 private:
  std::string name_;
  int64_t number_ = 0;
};

/// A list of nodes for each of some ids, padded at the end to the longest.
struct PaddedNodes {
  TensorDict values;  ///< Batch size [*ids.shape, longest, *batch]; zeros where padded.
  at::Tensor mask;    ///< bool [*ids.shape, longest], true where there is a node; on the CPU.
  at::Tensor ids;     ///< int64 [*ids.shape, longest], `kNoNode` where padded; on the CPU.
};

/// A tree of tensordicts with the same keys (its fields), stored as the rows of one preallocated tensordict.
///
/// This is a shared handle: a copy is the same tree. Tensors of ids are int64, of any shape; those returned are on the
/// CPU. An id that names no node throws TreeError. Values are copied in, detached, and must have their field's dtype.
/// Any number of threads may read, or write separate nodes; adding and removing nodes needs exclusive access.
class Tree {
 public:
  /// A tree with room for `n_nodes`, whose root is a copy of `root`. Every key of `root`, at any depth, is a field.
  Tree(const TensorDict& root, int64_t n_nodes);

  Node root() const;
  Node node(NodeId id) const;
  /// The number of nodes.
  int64_t size() const;
  /// The number of nodes that fit.
  int64_t capacity() const;
  /// The batch size of one node, called `batch` below.
  at::IntArrayRef batch_size() const;
  /// The keys of one node.
  Keys keys(Scope scope = Scope::Top) const;
  bool is_same(const Tree& other) const { return state_ == other.state_; }

  // Structure

  bool contains(NodeId id) const;
  /// `kNoNode` for the root.
  NodeId parent(NodeId id) const;
  /// In the order they were added.
  std::vector<NodeId> children(NodeId id) const;
  /// The child with that label, or `kNoNode`.
  NodeId find_child(NodeId parent, const Label& label) const;
  bool is_leaf(NodeId id) const;
  /// 0 for the root.
  int64_t depth(NodeId id) const;
  /// Nothing for the root.
  std::optional<Label> label(NodeId id) const;
  /// The integer labels, shaped like `ids`, with `fill` for the root and for `kNoNode`. A name throws TypeError.
  at::Tensor labels(const at::Tensor& ids, int64_t fill = -1) const;
  /// The ids of all nodes, or of `top` and all below it, depth first with each parent before its children.
  at::Tensor nodes() const;
  at::Tensor nodes(NodeId top) const;
  /// Those of `nodes` that have no children.
  at::Tensor leaves() const;
  at::Tensor leaves(NodeId top) const;

  /// Adds a node. `value` has exactly the tree's fields. Throws TreeError if the tree is full, or if the label is that
  /// of a sibling or a field.
  NodeId add_child(NodeId parent, const Label& label, const TensorDict& value);
  /// Adds a child for each element of `parents` and integer `labels`, which broadcast to one shape, or adds none.
  /// `values` has batch size [*shape, *batch], or [*batch] for one value in all. Returns their ids, in that shape.
  at::Tensor add_children(const at::Tensor& parents, const at::Tensor& labels, const TensorDict& values);
  at::Tensor add_children(NodeId parent, const at::Tensor& labels, const TensorDict& values);
  /// Removes a node other than the root, and all below it.
  void erase(NodeId id);
  /// Makes a node the root, and removes all that are not below it. The others keep their ids.
  void reroot(NodeId id);
  /// Makes room for `n_nodes` in all; never shrinks. Tensors read from a `Node` before no longer write through.
  void reserve(int64_t n_nodes);

  // Values. Where there are `keys`, only those fields are read; a nested key stands for all below it.

  /// Copies nodes into a Plain tensordict of batch size [*ids.shape, *batch].
  TensorDict gather(const at::Tensor& ids) const;
  TensorDict gather(const at::Tensor& ids, const Keys& keys) const;
  /// As `gather`, into the existing leaves of `out`, whose keys choose the fields. Allocates nothing if `out` is Plain
  /// and all tensors are contiguous and on the CPU.
  TensorDict gather_out(TensorDict out, const at::Tensor& ids) const;
  /// For each id, the nodes from the root down to it, both included.
  PaddedNodes gather_paths(const at::Tensor& ids) const;
  PaddedNodes gather_paths(const at::Tensor& ids, const Keys& keys) const;
  /// The same, but only the last `most` nodes of each path.
  PaddedNodes gather_paths(const at::Tensor& ids, const Keys& keys, int64_t most) const;
  /// For each id, its children in the order they were added.
  PaddedNodes gather_children(const at::Tensor& ids) const;
  PaddedNodes gather_children(const at::Tensor& ids, const Keys& keys) const;
  /// A forest of one tree for each id: that node and all below it, depth first. It has their `id`s too.
  TensorDict gather_subtrees(const at::Tensor& ids) const;
  TensorDict gather_subtrees(const at::Tensor& ids, const Keys& keys) const;
  /// The same for the paths from the root down to the ids, depth first, with each node once.
  TensorDict gather_ancestors(const at::Tensor& ids) const;
  TensorDict gather_ancestors(const at::Tensor& ids, const Keys& keys) const;
  /// Overwrites the fields that `values` has. Its batch broadcasts to [*ids.shape, *batch]. The last repeat wins.
  Tree& scatter_(const at::Tensor& ids, const TensorDict& values);
  /// As `scatter_`, but adds, once for each time an id occurs.
  Tree& scatter_add_(const at::Tensor& ids, const TensorDict& values);

  /// A deep copy with the same ids and capacity, on the same device or on the one given.
  Tree clone() const;
  Tree to(at::Device device) const;

 private:
  friend struct detail::TreeAccess;
  explicit Tree(std::shared_ptr<detail::TreeState> state) : state_(std::move(state)) {}

  std::shared_ptr<detail::TreeState> state_;
};

/// One node, which keeps its tree alive. Using it after it was erased throws TreeError.
/// A path is a `Key` of child labels, followed by a field's key where it names a field: `{"left", "right", "data"}`.
class Node {
 public:
  NodeId id() const { return id_; }
  Tree tree() const { return tree_; }

  /// The fields, as a tensordict that reads from and writes to the tree. A new key throws LockedError.
  TensorDict tensordict() const;
  operator TensorDict() const { return tensordict(); }

  /// The field at a path. It shares the tree's memory.
  at::Tensor get(const Key& path) const;
  /// Copies of the texts of a field.
  std::vector<std::string> get_texts(const Key& path) const;
  /// Copies the fields at one or more paths, which agree in shape and dtype, into a tensor [paths, *field].
  at::Tensor get_multiple_items(const Keys& paths) const;
  /// The descendant at a path.
  Node child(const Key& path) const;
  /// Whether a path names a descendant or a field.
  bool contains(const Key& path) const;
  /// Writes a field; or adds a child; or overwrites one, which keeps its descendants. The nested tensordicts of
  /// `value` that are not fields are set as its children in turn.
  void set(const Key& path, const Value& value) const;

  /// `node[path]` can be assigned to, as by `set`, or read as a Node, TensorDict or Tensor, but not kept.
  detail::NodeProxy operator[](Key path) const;
  detail::NodeProxy operator[](int64_t label) const;

  /// Replaces each field of this node and all below it by `function(field)`, which is called once for each field, on
  /// a tensor [nodes, *field] in the order of `Tree::nodes`.
  void apply_(const TensorDict::UnaryFunction& function) const;
  /// A copy of this node with each child nested under its label: the inverse of `make_tree`. Throws TreeError if that
  /// would nest deeper than a tensordict may, which is 100 levels.
  TensorDict to_nested() const;

  friend bool operator==(const Node& a, const Node& b) { return a.id_ == b.id_ && a.tree_.is_same(b.tree_); }

 private:
  friend struct detail::TreeAccess;
  Node(Tree tree, NodeId id) : tree_(std::move(tree)), id_(id) {}

  Tree tree_;
  NodeId id_;
};

/// The root of a new tree with room for `n_nodes`. The tensors at the top of `td` are the fields, and its nested
/// tensordicts become children.
Node make_tree(const TensorDict& td, int64_t n_nodes);

/// Joins forests with equal keys, and shifts `parent`. A forest is a tensordict of batch size [nodes] whose int64
/// `parent` is a row, or -1 at a root. Rows come in any order, and siblings are ordered by row.
TensorDict cat_forests(c10::ArrayRef<TensorDict> forests);

/// Saves the nodes, their ids and the capacity as a tensordict, in either of `save`'s formats.
void save(const Tree& tree, const std::filesystem::path& path);
/// Copies a saved tree into memory, on the CPU. Throws IoError if it is damaged or is not a tree.
Tree load_tree(const std::filesystem::path& path);

/// Print the size, the fields and an outline of the first nodes, and no values.
std::ostream& operator<<(std::ostream& stream, const Tree& tree);
std::ostream& operator<<(std::ostream& stream, const Node& node);
std::ostream& operator<<(std::ostream& stream, const Label& label);

namespace detail {

// NOLINTBEGIN(misc-unconventional-assign-operator, performance-noexcept-move-constructor): these assignments write
// into a tree, and may throw.
class NodeProxy {
 public:
  NodeProxy(Node owner, Key path) : owner_(std::move(owner)), path_(std::move(path)) {}
  NodeProxy(const NodeProxy&) = delete;

  operator Node() && { return owner_.child(path_); }
  operator at::Tensor() && { return owner_.get(path_); }
  operator TensorDict() && { return value().tensordict(); }
  void operator=(const Value& value) && { owner_.set(path_, value); }
  void operator=(const Node& node) && { owner_.set(path_, node.tensordict()); }
  void operator=(NodeProxy&& other) && { owner_.set(path_, other.value()); }
  NodeProxy operator[](const Key& path) && { return {std::move(owner_), std::move(path_) / path}; }
  NodeProxy operator[](int64_t label) && { return {std::move(owner_), std::move(path_) / std::to_string(label)}; }

 private:
  Value value() const;

  Node owner_;
  Key path_;
};
// NOLINTEND(misc-unconventional-assign-operator, performance-noexcept-move-constructor)

}  // namespace detail

inline detail::NodeProxy Node::operator[](Key path) const { return {*this, std::move(path)}; }
inline detail::NodeProxy Node::operator[](int64_t label) const { return {*this, std::to_string(label)}; }

}  // namespace tensordict
