#pragma once

#include <tensordict/nn/graph/trace.h>

namespace tensordict::detail {

/// A trace, and the symbols' values in it.
struct Probe {
  std::vector<int64_t> sizes;
  Trace trace;
};

/// The graph that gives each of the probes. After the first comes one for each symbol, which differs from the first in
/// that symbol alone, and then any others. Throws Error, naming the module, if there is no such graph.
Graph merge(const std::vector<Probe>& probes, std::vector<Symbol> symbols);

/// The module of the first call of `trace` that `graph` does not make at `sizes`, as errors begin.
std::optional<std::string> find_departure(const Graph& graph, c10::ArrayRef<int64_t> sizes, const Trace& trace);

/// Drops the calls and weights that nothing needs, and finds the constants.
void prune(Graph& graph);

}  // namespace tensordict::detail
