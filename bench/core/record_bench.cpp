// Everyday operations on a record of eight leaves, on one thread. Times are medians for one call.
//
// `alone/...` has the twins of the operations in peers/record.py, which compares times and checksums.
// `beside_loop/...` takes turns with a hand-written loop over a map of tensors; `speedup` is its time over ours.

#include <tensordict/core/ops.h>

#include <ATen/Parallel.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <benchmark/benchmark.h>

#include <algorithm>
#include <map>

#include "../interleave.h"
#include "record.h"

namespace {

using namespace tensordict;
using namespace tensordict::bench;
using at::indexing::Slice;
using Map = std::map<std::string, at::Tensor>;

constexpr int64_t kBatch = 256;
constexpr int64_t kBuffer = 100'000;

double checksum(const at::Tensor& leaf) { return leaf.sum(at::kDouble).item<double>(); }

double checksum(const TensorDict& td) {
  double sum = 0;
  for (const Value& leaf : td.values(Scope::Tensors)) sum += checksum(leaf.tensor());
  if (td.contains("name")) {
    for (const std::string& name : td.get_texts("name")) sum += std::stod(name);
  }
  return sum;
}

template <class Action>
void add_alone(const std::string& name, Action action) {
  benchmark::RegisterBenchmark("alone/" + name, [action](benchmark::State& state) mutable {
    Timer timer;
    for ([[maybe_unused]] auto turn : state) timer.take_turn(action);
    state.counters["tensordict_us"] = timer.median_us();
    state.counters["checksum"] = checksum(action(0));
  });
}

void add_twins() {
  const TensorDict td = record(kBatch);
  const std::vector<at::Tensor> leaves = leaves_of(td);
  add_alone("construct", [leaves](std::size_t) {
    return TensorDict({{"obs", leaves[0]},
                       {"action", leaves[1]},
                       {"logp", leaves[2]},
                       {"value", leaves[3]},
                       {{"next", "obs"}, leaves[4]},
                       {{"next", "reward"}, leaves[5]},
                       {{"next", "done"}, leaves[6]},
                       {{"next", "step"}, leaves[7]}},
                      {kBatch});
  });
  add_alone("get", [td](std::size_t) { return td.get("action"); });
  add_alone("nested_get", [td](std::size_t) { return td.get({"next", "reward"}); });
  add_alone("set", [target = td.copy(), leaves](std::size_t) mutable -> TensorDict& {
    return target.set("value", leaves[2]);
  });
  add_alone("select", [td](std::size_t) { return td.select({"obs", "action"}); });
  add_alone("write_row", [target = td.clone(), row = td.index({7}).clone()](std::size_t call) mutable -> TensorDict& {
    target[static_cast<int64_t>(call) % kBatch] = row;
    return target;
  });
  add_alone("stack_64", [rows = record(64).unbind()](std::size_t) { return stack(rows); });
  const TensorDict buffer = record(kBuffer);
  for (const int64_t count : {16, 256}) {
    // Scattered rows, other ones at each call, from a formula that Python can repeat.
    const std::vector<at::Tensor> picks =
        (at::arange(4096 * count, at::kLong).square() * 7919).remainder(999'983).remainder(kBuffer).split(count);
    add_alone(c10::str("gather_", count),
              [buffer, picks](std::size_t call) { return buffer.index({picks[call % picks.size()]}); });
  }
}

/// Fifty small leaves, as the weights of a small model are.
TensorDict small_leaves(float first) {
  TensorDict td({}, {4});
  for (int i = 0; i < 50; ++i) td.set(c10::str("leaf", i), at::arange(32, at::kFloat).view({4, 8}).add(first + i));
  return td;
}

void add_arithmetic() {
  const TensorDict a = small_leaves(0);
  const TensorDict b = small_leaves(1);
  add_alone("add_50", [a, b](std::size_t) { return a + b; });
  add_alone("scale_50", [a](std::size_t) { return a * 0.5; });
  // The target is at its end already, so the checksum does not depend on the number of calls.
  add_alone("lerp_50", [target = b.clone(), b](std::size_t) mutable -> TensorDict& { return target.lerp_(b, 0.25); });
}

void add_texts() {
  constexpr int64_t kRows = 10'000;
  std::vector<std::string> names;
  names.reserve(kRows);
  for (int64_t row = 0; row < kRows; ++row) names.push_back(std::to_string(row));
  const TensorDict table({{"name", Texts(names)}, {"size", at::arange(kRows, at::kFloat)}}, {kRows});
  const at::Tensor picks = (at::arange(kRows, at::kLong).square() * 7919).remainder(999'983).remainder(kRows);
  add_alone("gather_texts_10000", [table, picks](std::size_t) { return table.index({picks}); });
}

template <class Function>
Map map_each(const Map& leaves, Function function) {
  Map result;
  for (const auto& [name, leaf] : leaves) result.emplace_hint(result.end(), name, function(name, leaf));
  return result;
}

struct Workload {
  Workload() {
    names.reserve(keys.size());
    for (const Key& key : keys) leaves[names.emplace_back(key.str())] = td.get(key);
  }

  TensorDict td = record(kBatch);
  Map leaves;
  at::Tensor mask = at::arange(kBatch, at::kLong).remainder(3).eq(0);
  Keys keys = td.keys(Scope::Leaves);
  std::vector<std::string> names;
};

/// Each side then reads every leaf of its result by key.
void add_beside_loop(const std::string& name, TensorDict (*ours)(const Workload&), Map (*loop)(const Workload&)) {
  const auto run = [=](benchmark::State& state) {
    const Workload work;
    const TensorDict got = ours(work);
    const Map wanted = loop(work);
    for (const Key& key : work.keys) {
      if (!got.get(key).equal(wanted.at(key.str()))) return state.SkipWithError("the sides differ");
    }
    const auto subject = [&](std::size_t) {
      const TensorDict result = ours(work);
      int64_t elements = 0;
      for (const Key& key : work.keys) elements += result.get(key).numel();
      return elements;
    };
    const auto baseline = [&](std::size_t) {
      const Map result = loop(work);
      int64_t elements = 0;
      for (const std::string& key : work.names) elements += result.at(key).numel();
      return elements;
    };
    compare(state, baseline, subject);
  };
  benchmark::RegisterBenchmark("beside_loop/" + name, run);
}

void add_loops() {
  add_beside_loop(
      "row", [](const Workload& w) -> TensorDict { return w.td[3]; },
      [](const Workload& w) { return map_each(w.leaves, [](auto&, auto& leaf) { return leaf.select(0, 3); }); });
  add_beside_loop(
      "slice", [](const Workload& w) -> TensorDict { return w.td[Slice(1, 9)]; },
      [](const Workload& w) { return map_each(w.leaves, [](auto&, auto& leaf) { return leaf.slice(0, 1, 9); }); });
  add_beside_loop(
      "mask", [](const Workload& w) -> TensorDict { return w.td[w.mask]; },
      [](const Workload& w) {
        const at::Tensor rows = w.mask.nonzero().squeeze(1);
        return map_each(w.leaves, [&](auto&, auto& leaf) { return leaf.index_select(0, rows); });
      });
  add_beside_loop(
      "reshape", [](const Workload& w) { return w.td.reshape({16, -1}); },
      [](const Workload& w) {
        return map_each(w.leaves, [](auto&, auto& leaf) {
          at::DimVector sizes{16, leaf.size(0) / 16};
          sizes.append(leaf.sizes().begin() + 1, leaf.sizes().end());
          return leaf.reshape(sizes);
        });
      });
  add_beside_loop(
      "clone", [](const Workload& w) { return w.td.clone(); },
      [](const Workload& w) { return map_each(w.leaves, [](auto&, auto& leaf) { return leaf.clone(); }); });
  add_beside_loop(
      "cat_4", [](const Workload& w) { return cat({w.td, w.td, w.td, w.td}); },
      [](const Workload& w) {
        return map_each(w.leaves, [&](auto& key, auto& leaf) {
          return at::cat({leaf, w.leaves.at(key), w.leaves.at(key), w.leaves.at(key)});
        });
      });
}

}  // namespace

int main(int argc, char** argv) {
  at::set_num_threads(1);
  benchmark::Initialize(&argc, argv);
  add_twins();
  add_arithmetic();
  add_texts();
  add_loops();
  benchmark::RunSpecifiedBenchmarks();
}
