// Traces at several sizes become one graph for all sizes.

#include <tensordict/core/support/message.h>
#include <tensordict/nn/graph/merge.h>

#include <algorithm>
#include <ranges>

namespace tensordict::detail {
namespace {

constexpr const char* kVaries =
    "its operations change with the batch size or from call to call, as in a loop over rows, which cannot be recorded";

/// Whether two calls differ in nothing but integers.
bool same_form(const Call& a, const Call& b) {
  const auto same = [](const Argument& x, const Argument& y) {
    return x.kind == y.kind && x.values == y.values && x.ints.size() == y.ints.size() &&
           same_literal(x.literal, y.literal);
  };
  return a.op == b.op && a.results == b.results && std::ranges::equal(a.arguments, b.arguments, same);
}

std::optional<std::string> first_difference(const Graph& a, const Graph& b,
                                            const std::function<bool(const Call&, const Call&)>& same) {
  const auto [in_a, in_b] = std::ranges::mismatch(a.calls, b.calls, same);
  if (in_a == a.calls.end() && in_b == b.calls.end()) return std::nullopt;
  // Where one has moved on to the next module, it is the earlier module that made more calls in the other.
  const bool a_stays = in_a != a.calls.end() && in_a != a.calls.begin() && in_a->where == in_a[-1].where;
  return a_stays || in_b == b.calls.end() ? in_a->where : in_b->where;
}

/// What gives the number that `read` finds in each probe's graph.
template <class Read>
std::optional<SymbolicInt> fit(const std::vector<Probe>& probes, const Read& read) {
  const auto number = [&](std::size_t probe) -> int64_t { return read(probes[probe].trace.graph).offset; };
  SymbolicInt product{.factor = 1};
  for (int symbol = 0; symbol < std::ssize(probes[0].sizes); ++symbol) {
    if (number(symbol + 1) != number(0)) product.symbols.push_back(symbol);
  }
  SymbolicInt fitted{.symbols = product.symbols};
  if (!product.symbols.empty()) {
    const std::size_t other = product.symbols[0] + 1;
    fitted.factor = (number(other) - number(0)) / (product.at(probes[other].sizes) - product.at(probes[0].sizes));
  }
  fitted.offset = number(0) - fitted.at(probes[0].sizes);
  for (std::size_t probe = 0; probe < probes.size(); ++probe) {
    if (fitted.at(probes[probe].sizes) != number(probe)) return std::nullopt;
  }
  return fitted;
}

std::string reader_of(const Graph& graph, ValueId value) {
  const auto reads = [&](const Call& call) { return std::ranges::count(call.operands(), value) > 0; };
  const auto reader = std::ranges::find_if(graph.calls, reads);
  return reader != graph.calls.end() ? reader->where : std::string();
}

/// A weight whose memory is the same in every probe stays shared. Any other was made in the call, and must not vary.
void merge_weights(const std::vector<Probe>& probes, Graph& graph) {
  const auto contents = [&](const Probe& probe, std::size_t i) {
    const auto copy = probe.trace.copies.find(graph.weights[i].value);
    return copy != probe.trace.copies.end() ? copy->second : probe.trace.graph.weights[i].tensor;
  };
  for (std::size_t i = 0; i < graph.weights.size(); ++i) {
    Graph::Weight& weight = graph.weights[i];
    const auto shares = [&](const Probe& probe) {
      return probe.trace.graph.weights[i].tensor.is_set_to(weight.tensor);
    };
    if (std::ranges::all_of(probes, shares)) continue;
    weight.tensor = contents(probes[0], i);
    for (const Probe& probe : probes) {
      const at::Tensor other = contents(probe, i);
      if (other.sizes() == weight.tensor.sizes() && other.dtype() == weight.tensor.dtype() &&
          other.allclose(weight.tensor, 0, 0, /*equal_nan=*/true)) {
        continue;
      }
      fail<Error>(reader_of(graph, weight.value),
                  "a tensor that it fills outside ATen changes from call to call, which cannot be recorded");
    }
  }
}

void check_forms(const std::vector<Probe>& probes) {
  const Graph& first = probes[0].trace.graph;
  const auto same_output = [](const Graph::Output& a, const Graph::Output& b) {
    return a.key == b.key && a.value == b.value && a.sizes.size() == b.sizes.size();
  };
  for (const Probe& probe : probes) {
    const Graph& other = probe.trace.graph;
    if (const auto where = first_difference(first, other, same_form)) fail<Error>(*where, kVaries);
    if (first.weights.size() != other.weights.size() ||
        !std::ranges::equal(first.outputs, other.outputs, same_output)) {
      fail<Error>(first.calls.empty() ? "" : first.calls.back().where, kVaries);
    }
  }
}

}  // namespace

Graph merge(const std::vector<Probe>& probes, std::vector<Symbol> symbols) {
  check_forms(probes);
  Graph graph = probes[0].trace.graph;
  graph.symbols = std::move(symbols);
  merge_weights(probes, graph);
  for (std::size_t c = 0; c < graph.calls.size(); ++c) {
    Call& call = graph.calls[c];
    for (std::size_t a = 0; a < call.arguments.size(); ++a) {
      for (std::size_t i = 0; i < call.arguments[a].ints.size(); ++i) {
        const auto fitted = fit(probes, [&](const Graph& one) { return one.calls[c].arguments[a].ints[i]; });
        if (!fitted) {
          fail<Error>(call.where, "the argument ", call.op.schema().arguments()[a].name(), " of ", call.name(),
                      " changes from call to call, and not in step with the batch size, which cannot be recorded");
        }
        call.arguments[a].ints[i] = *fitted;
      }
    }
  }
  for (std::size_t k = 0; k < graph.inputs.size(); ++k) {
    for (std::size_t i = 0; i < graph.inputs[k].sizes.size(); ++i) {
      graph.inputs[k].sizes[i] = *fit(probes, [&](const Graph& one) { return one.inputs[k].sizes[i]; });
    }
  }
  for (std::size_t k = 0; k < graph.outputs.size(); ++k) {
    for (std::size_t i = 0; i < graph.outputs[k].sizes.size(); ++i) {
      graph.outputs[k].sizes[i] = fit(probes, [&](const Graph& one) { return *one.outputs[k].sizes[i]; });
    }
  }
  return graph;
}

std::optional<std::string> find_departure(const Graph& graph, c10::ArrayRef<int64_t> sizes, const Trace& trace) {
  const auto number = [&](const SymbolicInt& symbolic) { return symbolic.at(sizes); };
  const auto same_ints = [&](const Argument& a, const Argument& b) {
    return std::ranges::equal(a.ints, b.ints, {}, number, number);
  };
  return first_difference(graph, trace.graph, [&](const Call& a, const Call& b) {
    return same_form(a, b) && std::ranges::equal(a.arguments, b.arguments, same_ints);
  });
}

void prune(Graph& graph) {
  graph.all_calls = graph.calls;
  std::vector<bool> needed(graph.is_constant.size());
  for (const Graph::Output& output : graph.outputs) needed[output.value] = true;
  const auto is_unused = [&](const Call& call) {
    return !call.is_random && !call.results.empty() &&
           std::ranges::none_of(call.results, [&](ValueId value) -> bool { return needed[value]; });
  };
  for (const Call& call : std::views::reverse(graph.calls)) {
    if (is_unused(call)) continue;
    for (const ValueId value : call.operands()) needed[value] = true;
  }
  std::erase_if(graph.calls, is_unused);
  std::erase_if(graph.weights, [&](const Graph::Weight& weight) { return !needed[weight.value]; });

  for (const Graph::Weight& weight : graph.weights) graph.is_constant[weight.value] = true;
  for (const Call& call : graph.calls) {
    const bool constant = graph.is_constant_call(call);
    for (const ValueId value : call.results) graph.is_constant[value] = constant;
  }
}

}  // namespace tensordict::detail
