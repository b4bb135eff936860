#pragma once

// One recorded call as its translation sees it, and the table of translations.

#include <tensordict/nn/graph/graph.h>
#include <tensordict/nn/onnx/nodes.h>

#include <functional>
#include <initializer_list>

namespace tensordict::detail::onnx {

/// A graph, and its network so far.
struct Progress {
  const Graph* graph;
  std::vector<int64_t> sizes{};       ///< Of the symbols, in `tensors`. None is 1.
  std::vector<at::Tensor> tensors{};  ///< Of each value that is still to be read.
  Network network{};
  Values symbols{};    ///< Vectors of one. Undefined for one that no input has.
  Values values{};     ///< Of the values that are not constant.
  Value has_failed{};  ///< Whether any check so far has. Undefined before the first.

  Value value(ValueId id) { return graph->is_constant[id] ? network.constant(tensors[id]) : values[id]; }
};

class Site {
 public:
  /// An argument, by its position or by its name in the schema.
  struct Place {
    Place(int position) : position(position) {}
    Place(const char* name) : name(name) {}
    int position = 0;
    const char* name = nullptr;
  };

  Site(Progress& progress, const Call& call) : progress_(&progress), call_(&call) {}

  /// Throws the error for a call that cannot be exported, perhaps only `how` it is made.
  [[noreturn]] void refuse(std::string_view how = {}) const;

  /// False if the overload has no such argument, or it is None.
  bool has(Place place) const;
  Argument::Kind kind(Place place) const { return argument(place).kind; }
  bool is_constant(Place place) const;

  /// A tensor argument.
  Value operator[](Place place) const;
  /// A tensor or a number.
  Value as(Place place, at::ScalarType dtype) const;
  /// The same in the dtype that the first result is computed in.
  Value promoted(Place place) const { return as(place, widened(result().scalar_type())); }
  /// A list of tensors, in which an absent one is undefined.
  Values list(Place place) const;
  /// An integer or a list of them, which may follow the symbols; and those as a vector.
  const std::vector<SymbolicInt>& ints(Place place) const;
  Value sizes(Place place) const { return sizes(ints(place)); }
  Value sizes(const std::vector<SymbolicInt>& ints) const;
  Value constant(const at::Tensor& tensor) const { return progress_->network.constant(tensor); }
  /// A number in the dtype of `promoted`.
  Value number(double value) const;

  /// These refuse an argument that is not the same in every run.
  int64_t integer(Place place) const { return fixed(place).toInt(); }
  Axes integers(Place place) const;
  double real(Place place) const { return fixed(place).toScalar().toDouble(); }
  double real(Place place, double fallback) const { return has(place) ? real(place) : fallback; }
  bool flag(Place place) const { return has(place) && fixed(place).toBool(); }
  std::string text(Place place) const { return has(place) ? fixed(place).toStringRef() : ""; }
  std::vector<at::Tensor> constants(Place place) const;
  /// A dimension of the first argument, counted from the start.
  int64_t axis(Place place) const;

  /// These have the example's sizes, which a translation must not write down.
  c10::IValue example(Place place) const;
  int64_t rank(Place place = 0) const { return example(place).toTensor().dim(); }
  const at::Tensor& result() const { return progress_->tensors[call_->results[0]]; }
  std::size_t result_count() const { return call_->results.size(); }
  /// What the call gives with `first` as its first argument.
  at::Tensor applied_to(const at::Tensor& first) const;

 private:
  const Argument* find(Place place) const;
  const Argument& argument(Place place) const;
  c10::IValue fixed(Place place) const;

  Progress* progress_;
  const Call* call_;
};

/// From the names of ATen's operations, without their overloads, to translations. These need not cast their results.
struct Table {
  using Names = std::initializer_list<std::string_view>;

  void add(Names names, Value (*translate)(const Site&));
  void add(Names names, Values (*translate)(const Site&));
  /// For operations that differ only in a type of node, which follows each name.
  void add_each(std::initializer_list<std::pair<const char*, const char*>> types,
                Value (*translate)(const Site&, const char* type));

  std::unordered_map<std::string_view, std::function<Values(const Site&)>> entries;
};

void add_arithmetic(Table& table);
void add_activations(Table& table);
void add_reductions(Table& table);
void add_shapes(Table& table);
void add_indexing(Table& table);
void add_factories(Table& table);
void add_layers(Table& table);
void add_windows(Table& table);
void add_resizing(Table& table);
void add_sequences(Table& table);

}  // namespace tensordict::detail::onnx
