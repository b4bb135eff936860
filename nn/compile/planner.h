#pragma once

// What turns one call of a graph into steps of a plan.

#include <tensordict/nn/compile/plan.h>
#include <tensordict/nn/simd/dense.h>

#include <map>

namespace tensordict::detail {

/// Gives the values places in the arena, which are used again once a value has had its last use.
class Planner {
 public:
  Planner(const Graph& graph, Snapshot& snapshot, c10::ArrayRef<int64_t> sizes);
  Plan plan(const std::vector<at::Tensor>& inputs);

  /// The call that is being planned.
  const Call& call() const { return graph_.calls[now_]; }
  c10::ArrayRef<int64_t> sizes() const { return sizes_; }
  /// An argument that is no tensor.
  c10::IValue literal(std::size_t argument) const { return detail::bind(call().arguments[argument], {}, sizes_); }
  bool is_tensor(std::size_t argument) const { return call().arguments[argument].kind == Argument::Kind::Tensor; }
  ValueId value(std::size_t argument) const { return call().arguments[argument].values[0]; }
  Operand operand(ValueId value);
  Operand tensor(std::size_t argument) { return operand(value(argument)); }
  /// The dtype and sizes of the call's result, without a place.
  const Operand& described() const { return layouts_[call().results[0]].operand; }
  Operand result() { return operand(call().results[0]); }

  /// Memory that lasts to the end of this call.
  Operand scratch(at::ScalarType dtype, at::IntArrayRef sizes);
  Operand constant(const at::Scalar& value, at::ScalarType dtype);
  /// The matrix, packed; null if it is no constant.
  const float* packed(ValueId matrix, bool transposed);
  /// If the result is read only by an activation, that counts as done, and this gives it and the place of its result.
  std::pair<Unary, Operand> fuse_activation();

  void add(PlanStep step) { plan_.steps.push_back(std::move(step)); }

 private:
  struct Layout {
    Operand operand;          ///< In the arena, its offset counts from its root's start.
    ValueId root = kNoValue;  ///< The value whose memory it has; none outside the arena.
    bool is_table = false;
  };

  void find_layouts(const std::vector<at::Tensor>& inputs);
  bool lay_out_results(const Call& call, std::vector<at::Tensor>& tensors);
  void plan_call();
  void fall_back();
  int64_t allocate(int64_t bytes, std::size_t last_use);

  const Graph& graph_;
  Snapshot& snapshot_;
  std::vector<int64_t> sizes_;
  Plan plan_;
  std::vector<Layout> layouts_;
  std::vector<std::size_t> last_use_;  ///< Of each value, and of a root's views too.
  std::vector<int> readers_;
  std::vector<bool> pending_;  ///< For each call, whether it needs steps.
  std::size_t now_ = 0;
  std::map<ValueId, int64_t> starts_;
  struct Taken {
    int64_t bytes;
    std::size_t last_use;
  };
  std::map<int64_t, Taken> taken_;
};

// Each family adds the steps of `planner.call()`, or returns false if it has no kernel for it.
bool plan_copy(Planner& planner);
bool plan_arithmetic(Planner& planner);
bool plan_logic(Planner& planner);
bool plan_product(Planner& planner);
bool plan_rows(Planner& planner);

/// What `call` does to its first argument, if that is all that it reads and a kernel knows the function.
std::optional<Unary> as_unary(const Call& call, c10::ArrayRef<int64_t> sizes);

/// Whether `add_copy` converts between these dtypes.
bool can_copy(at::ScalarType from, at::ScalarType to);
/// `from` broadcasts to `to`.
void add_copy(Planner& planner, const Operand& from, const Operand& to);
/// `from` itself if it is contiguous and of `dtype`, and otherwise a copy that is.
Operand as_contiguous(Planner& planner, const Operand& from, at::ScalarType dtype);
/// An argument that is a tensor or a number, as `dtype`. Empty if no kernel converts it.
std::optional<Operand> argument_as(Planner& planner, std::size_t argument, at::ScalarType dtype);
/// For floats, with a contiguous `out`, which may be `in`.
void add_unary(Planner& planner, const Unary& function, const Operand& in, const Operand& out);
/// For floats. `a` and `b` broadcast to `out`, which is contiguous.
void add_binary(Planner& planner, Binary function, const Operand& a, const Operand& b, const Operand& out);

inline bool is_among(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

}  // namespace tensordict::detail
