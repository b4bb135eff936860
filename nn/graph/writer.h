#pragma once

// Appending calls to a graph, and what stands in for the calls that a graph does not hold.

#include <tensordict/nn/graph/graph.h>

namespace tensordict::detail {

Argument tensor_argument(ValueId value);
/// For anything that holds no tensor.
Argument plain_argument(const c10::IValue& value);

/// Whether the call draws from a generator.
bool draws(const Call& call);

class GraphWriter {
 public:
  explicit GraphWriter(Graph& graph) : graph_(graph) {}

  ValueId new_value();
  ValueId add_weight(at::Tensor tensor);
  /// Appends `call` with `count` new results, and returns them.
  std::vector<ValueId> append(Call call, std::size_t count);
  /// The same for `aten::NAME` or `aten::NAME.OVERLOAD`, in the running module. Defaults follow the `arguments`.
  std::vector<ValueId> emit(std::string_view name, std::vector<Argument> arguments, std::size_t count);
  ValueId emit(std::string_view name, std::vector<Argument> arguments) {
    return emit(name, std::move(arguments), 1)[0];
  }

  /// Appends a call that changes nothing, or simpler ones that give the same.
  std::vector<ValueId> append_plain(Call call, std::size_t count);
  /// Appends what gives the new value of the tensor of `dtype` that `call` writes to. Empty if ATen has no such call.
  std::optional<ValueId> append_twin(Call call, at::ScalarType dtype);
  /// `base` of `sizes`, with `values` at its flat `positions`.
  ValueId scatter(ValueId base, at::IntArrayRef sizes, ValueId positions, ValueId values);
  /// Appends a check that `value` still equals `tensor`.
  void expect(ValueId value, const at::Tensor& tensor, const std::string& message);

 private:
  std::vector<ValueId> append_cell(const Call& call);

  Graph& graph_;
};

}  // namespace tensordict::detail
