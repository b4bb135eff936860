// Replays a recording through ATen, for its ranks, dtypes and constants, and translates each call on the way.

#include <tensordict/core/support/message.h>
#include <tensordict/nn/graph/record.h>
#include <tensordict/nn/onnx.h>
#include <tensordict/nn/onnx/site.h>
#include <tensordict/nn/support/module_access.h>
#include <tensordict/nn/support/scopes.h>

#include <ATen/ATen.h>

#include <algorithm>
#include <list>
#include <ranges>

namespace tensordict {
namespace detail::onnx {
namespace {

const Table& translations() {
  static const Table kTable = [] {
    Table table;
    for (const auto add : {add_arithmetic, add_activations, add_reductions, add_shapes, add_indexing, add_factories,
                           add_layers, add_windows, add_resizing, add_sequences}) {
      add(table);
    }
    return table;
  }();
  return kTable;
}

bool is_check(const Call& call) { return call.name() == "_assert_async"; }

/// ONNX has no random state for an unused draw to move.
void keep_what_outputs_need(Graph& graph) {
  std::vector<bool> needed(graph.is_constant.size());
  for (const Graph::Output& output : graph.outputs) needed[output.value] = true;
  const auto is_idle = [&](const Call& call) {
    return !is_check(call) && std::ranges::none_of(call.results, [&](ValueId value) -> bool { return needed[value]; });
  };
  for (const Call& call : std::views::reverse(graph.calls)) {
    if (is_idle(call)) continue;
    for (const ValueId value : call.operands()) needed[value] = true;
  }
  std::erase_if(graph.calls, is_idle);
}

Network::Port::Dimension dimension_of(const Graph& graph, const std::optional<SymbolicInt>& size) {
  if (size && size->symbols.empty()) return {.size = size->offset};
  if (!size || size->symbols.size() > 1 || size->factor != 1 || size->offset != 0) return {};
  return {.name = graph.symbols[size->symbols[0]].name};
}

Network::Port port_of(const Graph& graph, const auto& leaf) {
  Network::Port port{.name = leaf.key.str(), .shape = {}};
  for (const auto& size : leaf.sizes) port.shape.push_back(dimension_of(graph, size));
  return port;
}

void add_input(Progress& progress, const Graph::Input& input, at::Tensor tensor) {
  const Value value = progress.network.add_input(port_of(*progress.graph, input), input.dtype);
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    for (const int symbol : input.sizes[dim].symbols) {
      tensor = tensor.index_select(dim, at::arange(progress.sizes[symbol]).remainder(tensor.size(dim)));
      if (!progress.symbols[symbol].defined()) progress.symbols[symbol] = shape_of(value, dim, dim + 1);
    }
  }
  progress.values[input.value] = value;
  progress.tensors[input.value] = std::move(tensor);
}

/// ATen has made the call already.
void translate(Progress& progress, const Call& call, const std::function<bool(ValueId)>& is_read) {
  const Site site(progress, call);
  if (is_check(call)) {
    const Value fails = !reshape(site.as(0, at::kBool), site[0].ints({}));
    progress.has_failed = progress.has_failed.defined() ? progress.has_failed | fails : fails;
    return;
  }
  const auto found = translations().entries.find(call.name());
  if (found == translations().entries.end()) site.refuse();
  try {
    for (const std::vector<ValueId>& values : {call.operands(), call.results}) {
      for (const ValueId value : values) element_type(progress.tensors[value].scalar_type());
    }
    const Values results = found->second(site);
    // A translation may leave out what is there for derivatives, such as a norm's statistics.
    if (results.size() > call.results.size()) site.refuse();
    if (std::ranges::any_of(call.results | std::views::drop(results.size()), is_read))
      site.refuse("with all of its results");
    for (std::size_t i = 0; i < results.size(); ++i) {
      progress.values[call.results[i]] = results[i].to(progress.tensors[call.results[i]].scalar_type());
    }
  } catch (const TypeError& error) {
    site.refuse(c10::str("(", error.what(), ")"));
  } catch (const c10::Error&) {
    site.refuse("with these arguments");  // An overload gives an argument another type than the translation reads.
  }
}

void translate(Progress& progress) {
  const Graph& graph = *progress.graph;
  std::list<KeepRandomState> random_states;
  for (const at::Generator& generator : graph.generators()) random_states.emplace_back(generator);
  const std::vector<std::size_t> last = last_uses(graph);
  for (std::size_t i = 0; i < graph.calls.size(); ++i) {
    const Call& call = graph.calls[i];
    evaluate(call, progress.tensors, progress.sizes);
    if (!graph.is_constant_call(call)) translate(progress, call, [&](ValueId value) { return last[value] > i; });
    for (const ValueId value : call.operands()) {
      if (last[value] == i) progress.tensors[value].reset();
    }
  }
}

/// ONNX has no checks, but an index out of range is an error.
Value unless_failed(const Progress& progress, const Value& output) {
  if (!progress.has_failed.defined()) return output;
  return gather(unsqueeze(output, {0}), 0, progress.has_failed.to(at::kLong));
}

}  // namespace
}  // namespace detail::onnx

void export_onnx(TensorDictModule& module, const TensorDict& example, const std::filesystem::path& path) {
  using namespace detail;
  const at::NoGradGuard no_grad;
  Graph graph = record(module, example);
  if (graph.outputs.empty()) fail<Error>(ModuleAccess::label(module), " writes no tensor, so it cannot be exported");
  onnx::keep_what_outputs_need(graph);

  onnx::Progress progress{.graph = &graph};
  for (const Symbol& symbol : graph.symbols) progress.sizes.push_back(symbol.traced);
  progress.symbols.resize(graph.symbols.size());
  progress.tensors.resize(graph.is_constant.size());
  progress.values.resize(graph.is_constant.size());
  for (const auto& weights : {module.named_parameters(), module.named_buffers()}) {
    for (const auto& weight : weights) progress.network.name_weight(weight.value(), weight.key());
  }
  for (const Graph::Weight& weight : graph.weights) progress.tensors[weight.value] = weight.tensor.detach();
  for (const Graph::Input& input : graph.inputs) onnx::add_input(progress, input, example.get(input.key));

  onnx::translate(progress);
  for (const Graph::Output& output : graph.outputs) {
    progress.network.add_output(onnx::port_of(graph, output),
                                onnx::unless_failed(progress, progress.value(output.value)));
  }
  progress.network.write(path);
}

}  // namespace tensordict
