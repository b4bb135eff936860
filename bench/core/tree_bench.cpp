// Tree gathers beside their baselines, on one thread unless a name says otherwise.
//
// Both sides of a comparison run in one benchmark, taking turns, and their results are checked to be equal first.
// The counters `baseline_us` and `tensordict_us` are medians for one call, and `speedup` is their ratio.

#include <tensordict/core/ops.h>
#include <tensordict/core/tree/state.h>

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/index_select.h>
#include <ATen/ops/rand.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <benchmark/benchmark.h>

#include <algorithm>

#include "../interleave.h"

namespace {

using namespace tensordict;
using namespace tensordict::bench;

void require(bool holds, const char* what) {
  if (!holds) throw std::logic_error(what);
}

// Gathers by path

/// The same nodes as a nested tensordict and as a tree.
struct PathWorkload {
  static TensorDict make_node() { return TensorDict({{"data", at::rand({2, 3, 4})}}, {2, 3}); }

  /// Adds the node `lefts` times left and then `rights` times right, whose parent exists.
  void add(int lefts, int rights) {
    std::vector<std::string> path(lefts, "left");
    path.resize(lefts + rights, "right");
    if (!path.empty()) {
      const TensorDict value = make_node();
      nested.set(path, value);
      root.set(path, value);
    }
    ids.push_back(path.empty() ? root.id() : root.child(path).id());
    path.emplace_back("data");
    paths.emplace_back(path);
  }

  at::Tensor look_up_and_stack() const {
    std::vector<at::Tensor> leaves;
    leaves.reserve(paths.size());
    for (const Key& path : paths) leaves.push_back(nested.get(path));
    return at::stack(leaves);
  }

  TensorDict nested = make_node();
  Node root = make_tree(nested, 100);
  Keys paths;
  std::vector<NodeId> ids;
};

PathWorkload wide() {
  PathWorkload workload;
  for (int lefts = 0; lefts <= 9; ++lefts) {
    for (int rights = lefts == 0 ? 1 : 0; lefts + rights <= 9; ++rights) workload.add(lefts, rights);
  }
  require(workload.paths.size() == 54, "the wide workload has 54 paths");
  return workload;
}

PathWorkload deep() {
  PathWorkload workload;
  for (int lefts = 0; lefts <= 26; ++lefts) workload.add(lefts, 0);
  return workload;
}

void by_path(benchmark::State& state, PathWorkload (*make)()) {
  const PathWorkload workload = make();
  const auto gather = [&](std::size_t /*call*/) { return workload.root.get_multiple_items(workload.paths); };
  require(gather(0).equal(workload.look_up_and_stack()), "the sides differ");
  compare(state, [&](std::size_t /*call*/) { return workload.look_up_and_stack(); }, gather);
}
BENCHMARK_CAPTURE(by_path, wide, wide);
BENCHMARK_CAPTURE(by_path, deep, deep);

void by_id(benchmark::State& state, PathWorkload (*make)()) {
  const PathWorkload workload = make();
  const Tree tree = workload.root.tree();
  const at::Tensor ids = at::tensor(workload.ids, at::kLong);
  const auto gather = [&](std::size_t /*call*/) { return tree.gather(ids); };
  require(gather(0).get("data").equal(workload.look_up_and_stack()), "the sides differ");
  compare(state, [&](std::size_t /*call*/) { return workload.look_up_and_stack(); }, gather);
}
BENCHMARK_CAPTURE(by_id, wide, wide);
BENCHMARK_CAPTURE(by_id, deep, deep);

// Gathers of random rows

constexpr int64_t kRows = 100'000;

TensorDict record() {
  return TensorDict({{"obs", at::rand({kRows, 64})},
                     {"action", at::rand({kRows, 8})},
                     {"logp", at::rand({kRows})},
                     {"value", at::rand({kRows})},
                     {{"next", "obs"}, at::rand({kRows, 64})},
                     {{"next", "reward"}, at::rand({kRows})},
                     {{"next", "done"}, at::rand({kRows}) < 0.5},
                     {{"next", "step"}, at::randint(1000, {kRows}, at::kLong)}},
                    {kRows});
}

/// The same rows as plain tensors and, in memory of its own, as a tree.
struct RowWorkload {
  RowWorkload(const TensorDict& data, int64_t count) : tree(data.index({0}), kRows) {
    tree.add_children(tree.root().id(), at::arange(1, kRows), data.index({at::indexing::Slice(1)}));
    for (const Value& leaf : data.values(Scope::Leaves)) leaves.push_back(leaf.tensor());
    // Enough draws that a row has left the cache before its draw comes round again.
    const at::Tensor draws = at::randint(kRows, {4 * kRows / count + 1, count}, at::kLong);
    rows = draws.unbind();
    ids = tree.nodes().take(draws).unbind();
  }

  const at::Tensor& ids_for(std::size_t call) const { return ids[call % ids.size()]; }

  std::vector<at::Tensor> index_select(std::size_t call) const {
    std::vector<at::Tensor> results;
    results.reserve(leaves.size());
    for (const at::Tensor& leaf : leaves) results.push_back(leaf.index_select(0, rows[call % rows.size()]));
    return results;
  }

  void require_equal(const TensorDict& gathered, std::size_t call) const {
    const auto is_equal = [](const Value& a, const at::Tensor& b) { return a.tensor().equal(b); };
    require(std::ranges::equal(gathered.values(Scope::Leaves), index_select(call), is_equal), "the sides differ");
  }

  Tree tree;
  std::vector<at::Tensor> leaves;
  std::vector<at::Tensor> rows;
  std::vector<at::Tensor> ids;
};

void compare_gather(benchmark::State& state, const RowWorkload& workload) {
  const auto gather = [&](std::size_t call) { return workload.tree.gather(workload.ids_for(call)); };
  workload.require_equal(gather(1), 1);
  compare(state, [&](std::size_t call) { return workload.index_select(call); }, gather);
}

void record_gather(benchmark::State& state) { compare_gather(state, RowWorkload(record(), state.range(0))); }
BENCHMARK(record_gather)->Arg(16)->Iterations(2000);
BENCHMARK(record_gather)->Arg(256)->Iterations(300);
BENCHMARK(record_gather)->Arg(4096)->Iterations(25);

void record_gather_out(benchmark::State& state) {
  const RowWorkload workload(record(), state.range(0));
  const TensorDict out = workload.tree.gather(workload.ids_for(0));
  const auto gather = [&](std::size_t call) { return workload.tree.gather_out(out, workload.ids_for(call)); };
  workload.require_equal(gather(1), 1);
  compare(state, [&](std::size_t call) { return workload.index_select(call); }, gather);
}
BENCHMARK(record_gather_out)->Arg(16)->Iterations(2000);
BENCHMARK(record_gather_out)->Arg(256)->Iterations(300);
BENCHMARK(record_gather_out)->Arg(4096)->Iterations(25);

/// 256 rows of one float32 leaf of the given width.
void odd_width_gather(benchmark::State& state) {
  compare_gather(state, RowWorkload(TensorDict({{"x", at::rand({kRows, state.range(0)})}}, {kRows}), 256));
}
BENCHMARK(odd_width_gather)->Arg(3)->Arg(7)->Arg(13)->Arg(37)->Arg(101)->Arg(333)->Iterations(300);

void record_gather_two_threads(benchmark::State& state) {
  at::set_num_threads(2);
  compare_gather(state, RowWorkload(record(), state.range(0)));
  at::set_num_threads(1);
}
BENCHMARK(record_gather_two_threads)->Arg(4096)->Iterations(25);

// Insertion

/// Builds a tree node by node, with `branching` children for each parent. Gives the nanoseconds for one node.
double time_insertion(benchmark::State& state, int64_t n_nodes, int64_t branching) {
  const TensorDict value({{"x", at::rand({4})}}, {});
  Tree tree(value, n_nodes);
  std::vector<NodeId> ids(n_nodes, tree.root().id());
  const double elapsed = microseconds([&] {
    for (int64_t i = 0; i + 1 < n_nodes; ++i) ids[i + 1] = tree.add_child(ids[i / branching], i % branching, value);
  });
  require(tree.size() == n_nodes, "nodes are missing");
  const std::size_t bytes = tensordict::detail::TreeAccess::state(tree).topology.bytes();
  state.counters["bytes_per_node"] = static_cast<double>(bytes) / static_cast<double>(n_nodes);
  return 1000 * elapsed / static_cast<double>(n_nodes);
}

/// The argument is the branching factor.
void insertion_growth(benchmark::State& state) {
  for ([[maybe_unused]] auto once : state) {
    const double before = time_insertion(state, 1'000'000, state.range(0));
    const double large = time_insertion(state, 10'000'000, state.range(0));
    const double small = std::min(before, time_insertion(state, 1'000'000, state.range(0)));
    state.counters["ns_at_1M"] = small;
    state.counters["ns_at_10M"] = large;
    state.counters["growth"] = large / small;
  }
}
BENCHMARK(insertion_growth)->Arg(8)->Arg(100)->Iterations(1);

void insertion(benchmark::State& state, int64_t n_nodes, int64_t branching) {
  for ([[maybe_unused]] auto once : state) state.counters["ns_per_node"] = time_insertion(state, n_nodes, branching);
}
BENCHMARK_CAPTURE(insertion, 100000_children, 100'001, 100'000)->Iterations(1);
BENCHMARK_CAPTURE(insertion, chain_of_a_million, 1'000'001, 1)->Iterations(1);

}  // namespace

int main(int argc, char** argv) {
  at::set_num_threads(1);
  at::manual_seed(0);
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
  return 0;
}
