#pragma once

// What a module does, as a list of ATen calls without side effects. `compile` plans it and `export_onnx` writes it.

#include <tensordict/core/key.h>

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/ivalue.h>
#include <c10/util/ArrayRef.h>

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tensordict::detail {

/// A tensor of a graph: an input, a weight, or a result of one call.
using ValueId = int;
constexpr ValueId kNoValue = -1;

/// An integer that may follow the sizes that vary: `factor` times the product of the `symbols`, plus `offset`.
struct SymbolicInt {
  int64_t offset = 0;
  int64_t factor = 0;
  std::vector<int> symbols{};  ///< Indices into `Graph::symbols`; none for a plain number.

  int64_t at(c10::ArrayRef<int64_t> sizes) const;
};

/// One argument of a call. A call has all of its schema's, defaults included.
struct Argument {
  enum class Kind : std::uint8_t {
    Literal,  ///< `literal`: None (also for an undefined tensor), a bool, a double, a string and so on
    Tensor,   ///< `values[0]`
    Tensors,  ///< `values`, in which an absent tensor is `kNoValue`
    Int,      ///< `ints[0]`; also a dtype, or a Scalar that is an integer
    Ints,     ///< `ints`
  };
  Kind kind = Kind::Literal;
  c10::IValue literal{};
  std::vector<ValueId> values{};
  std::vector<SymbolicInt> ints{};

  /// Whether it holds an integer that follows a symbol.
  bool is_symbolic() const;
};

struct Call {
  c10::OperatorHandle op;
  std::vector<Argument> arguments{};
  std::vector<ValueId> results{};  ///< With lists of tensors laid out flat. `_assert_async` has none.
  std::string where{};             ///< Its module, as errors begin: `step 'actor.net' (MLP(4, 2)): `.
  bool is_random = false;          ///< Whether it draws from a generator.

  /// `add` for any overload of `aten::add`. Other namespaces stay.
  std::string_view name() const;
  /// The argument that the schema calls so, or null.
  const Argument* find(std::string_view argument) const;
  /// The tensors among its arguments.
  std::vector<ValueId> operands() const;
};

/// A size that may differ from the example's.
struct Symbol {
  std::string name;  ///< `batch` (`batch_1` and so on for further dimensions), or `KEY_length`
  int64_t example;
  bool is_batch = false;
  int64_t traced = 0;  ///< A size that the module takes: above 1, and small if it may be.
};

struct Graph {
  /// A leaf of the tensordict. Its sizes are plain numbers or single symbols.
  struct Input {
    Key key;
    ValueId value;
    at::ScalarType dtype;
    std::vector<SymbolicInt> sizes;
  };
  /// A leaf of the tensordict. A size that follows the symbols in some other way is absent.
  struct Output {
    Key key;
    ValueId value;
    std::vector<std::optional<SymbolicInt>> sizes;
  };
  /// A tensor that no call made. A parameter or buffer shares the module's memory; any other is a copy.
  struct Weight {
    ValueId value;
    at::Tensor tensor;
  };

  /// The batch dimensions come first, unless the module takes no other batch size than the example's.
  std::vector<Symbol> symbols;
  int64_t batch_dims = 0;
  /// Whether a batch of any number of dimensions gives the same as its rows in one.
  bool flattens = false;
  std::vector<Input> inputs;
  std::vector<Weight> weights;
  std::vector<Call> calls;      ///< In order. Each is needed by an output, or is a check or a random draw.
  std::vector<Call> all_calls;  ///< With those that nothing needs.
  std::vector<Output> outputs;
  /// For each value, whether it follows from the weights alone: from no input, symbol or random draw.
  std::vector<bool> is_constant;

  /// The symbols' values in the example.
  std::vector<int64_t> example_sizes() const;
  /// Whether the call reads only constants, and follows no symbol or generator.
  bool is_constant_call(const Call& call) const;
  /// The generators that its calls draw from, the default one first.
  std::vector<at::Generator> generators() const;
};

/// The argument as ATen takes it, given the tensor of each value and the symbols' `sizes`.
c10::IValue bind(const Argument& argument, const std::vector<at::Tensor>& tensors, c10::ArrayRef<int64_t> sizes);
/// Makes the call through ATen and sets its results in `tensors`. An error names the call's module.
void evaluate(const Call& call, std::vector<at::Tensor>& tensors, c10::ArrayRef<int64_t> sizes,
              const std::function<void(torch::jit::Stack&)>& invoke = {});
/// Calls `op`, or `invoke` in its place, and begins its errors with `where`.
void call_in(const std::string& where, const c10::OperatorHandle& op, torch::jit::Stack& stack,
             const std::function<void(torch::jit::Stack&)>& invoke = {});
/// The tensor of every value, given one for each of `graph.inputs`. Without `keep_all`, those of the outputs alone.
std::vector<at::Tensor> evaluate(const Graph& graph, const std::vector<at::Tensor>& inputs,
                                 c10::ArrayRef<int64_t> sizes, bool keep_all = true);

/// For each value, the index of the last call that reads or makes it; for an output, the number of calls.
std::vector<std::size_t> last_uses(const Graph& graph);

/// For arguments that hold no tensor. NaN is itself, and 0 is not -0.
bool same_literal(const c10::IValue& a, const c10::IValue& b);

/// The tensors among a call's arguments or results, with lists laid out flat.
std::vector<at::Tensor> tensors_in(c10::ArrayRef<c10::IValue> values);

}  // namespace tensordict::detail
