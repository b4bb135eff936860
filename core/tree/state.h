#pragma once

#include <tensordict/core/index/row_kernel.h>
#include <tensordict/core/storage/walk.h>
#include <tensordict/core/tree/topology.h>

namespace tensordict::detail {

/// What the handles of one tree share.
struct TreeState {
  /// Room for `capacity` nodes like one of `sample`, whose first `dims` dimensions are not a node's. Writes no values.
  TreeState(std::string_view op, const Storage& sample, std::size_t dims, int64_t capacity, Topology shape = {});

  int64_t capacity() const { return source->batch()[0]; }
  at::IntArrayRef node_batch() const { return source->batch().slice(1); }

  Row row(std::string_view op, NodeId id) const {
    if (!topology.contains(id)) refuse(op, id);
    return Topology::row_of(id);
  }
  [[noreturn]] void refuse(std::string_view op, NodeId id) const;

  /// Throws unless `value` has every field, with a batch size that ends in a node's.
  void check_complete(Context& context, const Storage& value) const;
  /// Throws unless `count` more nodes fit.
  void check_room(std::string_view op, int64_t count) const;
  /// The index of one row of `source`.
  BatchIndex index_of(Row row) const { return BatchIndex(source->batch(), {BatchIndex::Step::select(row)}); }

  PlainPtr source;  // Batch size [capacity, *batch]. Free rows hold anything.
  Topology topology;
  bool has_integer_field = false;  // Whether a field has a name such as "0".
};

struct TreeAccess {
  static TreeState& state(const Tree& tree) { return *tree.state_; }
  static Tree tree(std::shared_ptr<TreeState> state) { return Tree(std::move(state)); }
  static Node node(const Tree& tree, NodeId id) { return {tree, id}; }
};

/// A tensor of ids, readable on the CPU.
class Ids {
 public:
  /// Throws TypeError unless it is int64. `what` names it in that message.
  Ids(std::string_view op, const at::Tensor& ids, std::string_view what = "ids");
  /// Also checks that each id names a node.
  Ids(std::string_view op, const at::Tensor& ids, const TreeState& state);

  const at::Tensor& tensor() const { return tensor_; }
  at::IntArrayRef shape() const { return tensor_.sizes(); }
  c10::ArrayRef<NodeId> list() const { return list_; }
  Rows rows() const { return {list_.data(), std::ssize(list_), kRowMask}; }
  /// The rows as a new tensor [count] on the CPU, for ATen.
  at::Tensor row_tensor() const;
  /// The index of these rows in `state.source`.
  BatchIndex index(const TreeState& state) const;

 private:
  at::Tensor tensor_;
  c10::ArrayRef<NodeId> list_;
};

/// Nodes that have been linked, and are removed again unless their values get written.
class NewNodes {
 public:
  NewNodes(std::string_view op, TreeState& state) : op_(op), state_(state) {}
  NewNodes(const NewNodes&) = delete;
  NewNodes& operator=(const NewNodes&) = delete;
  ~NewNodes();

  /// Throws TreeError if the label is taken or the tree is full.
  Row add(Row parent, const Label& label);
  void keep() { rows_.clear(); }

 private:
  std::string_view op_;
  TreeState& state_;
  c10::SmallVector<Row, 4> rows_;
};

/// A copy of `numbers` on the CPU.
at::Tensor int64_tensor(c10::ArrayRef<int64_t> numbers);

}  // namespace tensordict::detail
