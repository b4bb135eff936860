// Each operation on the record of 256 rows, and at ten times the keys and ten times the rows, on one thread.
//
// The baseline is the bare ATen calls on a list of tensors. An operation on keys makes none, so its baseline is the
// same work on a std::unordered_map of tensors. Each side has its own copy of the data, and their results must agree.

#include <tensordict/core/ops.h>
#include <tensordict/core/tree.h>

#include <ATen/Parallel.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include <unordered_map>

#include "../growth.h"
#include "record.h"

namespace {

using namespace tensordict;
using namespace tensordict::bench;
using at::Tensor;
using at::indexing::Slice;
using Leaves = std::vector<Tensor>;
using Map = std::unordered_map<std::string, Tensor>;

struct Data {
  Data(int64_t rows, int64_t copies) : rows(rows), td(records(rows, copies)), other(records(rows, copies)) {
    tree.add_children(tree.root().id(), at::arange(1, rows), td.index({Slice(1)}));
    for (const Item& item : flat_items) {
      names.push_back(item.key.str());
      map.emplace(names.back(), item.value.tensor());
    }
  }

  int64_t rows;
  TensorDict td;
  TensorDict other;
  Tensor mask = at::arange(rows).remainder(3).eq(0);
  Tensor picks = (at::arange(rows / 4) * 7919).remainder(rows);  // Also ids, since the tree's rows are all fresh.
  TensorDict row = other.index({7});
  TensorDict picked = other.index({picks});
  TensorDict stacked = stack({other, other});
  TensorDict joined = cat({other, other});
  Tree tree{td.index({0}), rows};

  Leaves leaves = leaves_of(td);
  Leaves others = leaves_of(other);
  Leaves row_leaves = leaves_of(row);
  Leaves picked_leaves = leaves_of(picked);
  Leaves stacked_leaves = leaves_of(stacked);
  Leaves joined_leaves = leaves_of(joined);

  TensorDict flat = td.flatten_keys();
  std::vector<Item> flat_items = flat.items();
  std::vector<std::string> names;
  Map map;
};

// Any result as a list of tensors, to compare.
Leaves listed(const Leaves& leaves) { return leaves; }
Leaves listed(const Tensor& leaf) { return {leaf}; }
Leaves listed(const TensorDict& td) { return leaves_of(td); }
Leaves listed(const Tree& tree) { return leaves_of(tree.gather(tree.nodes())); }
Leaves listed(std::size_t number) { return {at::arange(static_cast<int64_t>(number))}; }
Leaves listed(const std::vector<TensorDict>& pieces) { return leaves_of(pieces.back()); }
Leaves listed(const std::vector<Leaves>& pieces_of_each) {
  Leaves last;
  for (const Leaves& pieces : pieces_of_each) last.push_back(pieces.back());
  return last;
}

template <class Ours, class Bare>
void add(const std::string& name, Ours ours, Bare bare) {
  const auto run = [=](benchmark::State& state) {
    std::vector<Sides> sizes;
    for (const auto& [size, rows, copies] : {std::tuple{"", 256, 1}, {"keys", 256, 10}, {"rows", 2560, 1}}) {
      const auto mine = std::make_shared<Data>(rows, copies);
      const auto theirs = std::make_shared<Data>(rows, copies);
      if (!std::ranges::equal(listed(ours(*mine)), listed(bare(*theirs)), &Tensor::equal)) {
        return state.SkipWithError("the sides differ");
      }
      sizes.push_back(
          {size, [=] { benchmark::DoNotOptimize(bare(*theirs)); }, [=] { benchmark::DoNotOptimize(ours(*mine)); }});
    }
    compare_growth(state, sizes);
  };
  benchmark::RegisterBenchmark(name, run)->Iterations(name == "unbind" ? 5 : 31);
}

/// `function` gets the data, a leaf and its position, and gives that leaf's result.
template <class Ours, class Function>
void add_mapped(const std::string& name, Ours ours, Function function) {
  add(name, ours, [=](Data& d) {
    std::vector<decltype(function(d, d.leaves[0], 0))> results;
    results.reserve(d.leaves.size());
    for (std::size_t i = 0; i < d.leaves.size(); ++i) results.push_back(function(d, d.leaves[i], i));
    return results;
  });
}

/// The same for an operation that writes into `target`.
template <class Ours, class Function>
void add_written(const std::string& name, Ours ours, Function function, Leaves Data::* target = &Data::leaves) {
  add(name, ours, [=](Data& d) -> Leaves& {
    for (std::size_t i = 0; i < d.leaves.size(); ++i) function(d, (d.*target)[i], i);
    return d.*target;
  });
}

// Short forms of the lambdas that those take.
#define OURS(...) [](Data& d) { return __VA_ARGS__; }
#define LEAF(...) \
  []([[maybe_unused]] Data& d, [[maybe_unused]] Tensor& x, [[maybe_unused]] std::size_t i) { return __VA_ARGS__; }

Tensor rows_mask(const Data& d, const Tensor& x) { return x.dim() == 1 ? d.mask : d.mask.unsqueeze(1); }

at::DimVector in_front(at::DimVector sizes, const Tensor& x, int64_t replaced) {
  sizes.append(x.sizes().begin() + replaced, x.sizes().end());
  return sizes;
}

void add_indexing() {
  add_mapped("index_row", OURS(d.td.index({3})), LEAF(x.select(0, 3)));
  add_mapped("index_slice", OURS(d.td.index({Slice(1, 9)})), LEAF(x.slice(0, 1, 9)));
  add_mapped("index_tensor", OURS(d.td.index({d.picks})), LEAF(x.index_select(0, d.picks)));
  const auto masked = [](Data& d) {
    const Tensor rows = d.mask.nonzero().squeeze(1);
    Leaves results;
    results.reserve(d.leaves.size());
    for (const Tensor& x : d.leaves) results.push_back(x.index_select(0, rows));
    return results;
  };
  add("index_mask", OURS(d.td.index({d.mask})), masked);
  add("masked_select", OURS(d.td.masked_select(d.mask)), masked);
  add_mapped("gather", OURS(d.td.gather(0, d.picks)), LEAF(x.index_select(0, d.picks)));
  add_mapped("sub", OURS(d.td.sub({Slice(1, 9)}).copy()), LEAF(x.slice(0, 1, 9)));
  add_mapped("where", OURS(d.td.where(d.mask, d.other)), LEAF(at::where(rows_mask(d, x), x, d.others[i])));
}

void add_writing() {
  add_written("write_row", OURS(d.td.index_put_({3}, d.row)), LEAF(x.select(0, 3).copy_(d.row_leaves[i])));
  add_written("write_rows", OURS(d.td.index_put_({d.picks}, d.picked)),
              LEAF(x.index_copy_(0, d.picks, d.picked_leaves[i])));
  add_written("update_", OURS(d.td.update_(d.other)), LEAF(x.copy_(d.others[i])));
  add_written("fill_", OURS(d.td.fill_(1)), LEAF(x.fill_(1)));
  add_written("masked_fill_", OURS(d.td.masked_fill_(d.mask, 1)), LEAF(x.masked_fill_(rows_mask(d, x), 1)));
  add_written("apply_", OURS(d.td.apply_([](const Tensor& x) { return x.flip(0); })), LEAF(x.copy_(x.flip(0))));
  add("set_", OURS(d.td.set_("obs", d.others[0]).get("obs")), OURS(d.leaves[0].copy_(d.others[0])));
}

void add_shapes() {
  add_mapped("view", OURS(d.td.view({16, -1}).copy()), LEAF(x.view(in_front({16, d.rows / 16}, x, 1))));
  add_mapped("reshape", OURS(d.td.reshape({16, -1})), LEAF(x.reshape(in_front({16, d.rows / 16}, x, 1))));
  add_mapped("unsqueeze", OURS(d.td.unsqueeze(0).copy()), LEAF(x.unsqueeze(0)));
  add_mapped("transpose", OURS(d.stacked.transpose(0, 1).copy()), LEAF(d.stacked_leaves[i].transpose(0, 1)));
  add_mapped("expand", OURS(d.td.expand({2, -1})), LEAF(x.expand(in_front({2}, x, 0))));
  add_mapped("unbind", OURS(d.td.unbind()), LEAF(x.unbind()));
  add_mapped("split", OURS(d.td.split(32)), LEAF(x.split(32)));
  add_mapped("chunk", OURS(d.td.chunk(4)), LEAF(x.chunk(4)));
}

void add_values() {
  add_mapped("apply", OURS(d.td.apply([](const Tensor& x) { return x.flip(0); })), LEAF(x.flip(0)));
  add_mapped("clone", OURS(d.td.clone()), LEAF(x.clone()));
  add_mapped("contiguous", OURS(d.stacked.transpose(0, 1).contiguous()),
             LEAF(d.stacked_leaves[i].transpose(0, 1).contiguous()));
  add_mapped("detach", OURS(d.td.detach()), LEAF(x.detach()));
  add_mapped("to_dtype", OURS(d.td.to(at::kHalf)), LEAF(x.is_floating_point() ? x.to(at::kHalf) : x));
  add("equal", OURS(std::size_t{equal(d.td, d.other)}),
      OURS(std::size_t{std::ranges::equal(d.leaves, d.others, &Tensor::equal)}));
}

void add_joins() {
  add_mapped("stack", OURS(stack({d.td, d.other})), LEAF(at::stack({x, d.others[i]})));
  add_mapped("cat", OURS(cat({d.td, d.other})), LEAF(at::cat({x, d.others[i]})));
  add_mapped("lazy_stack", OURS(lazy_stack({d.td, d.other}).copy()), LEAF(at::stack({x, d.others[i]})));
  add_written("stack_out", OURS(stack_out(d.stacked, {d.td, d.other})),
              LEAF(at::stack_out(x, {d.leaves[i], d.others[i]})), &Data::stacked_leaves);
  add_written("cat_out", OURS(cat_out(d.joined, {d.td, d.other})), LEAF(at::cat_out(x, {d.leaves[i], d.others[i]})),
              &Data::joined_leaves);
  add_mapped("pad", OURS(pad(d.td, {0, 8})),
             LEAF(x.dim() == 1 ? at::constant_pad_nd(x, {0, 8}) : at::constant_pad_nd(x, {0, 0, 0, 8})));
  add_mapped("pad_sequence", OURS(pad_sequence({d.td, d.picked}).values), [](Data& d, const Tensor& x, std::size_t i) {
    Tensor padded = x.new_zeros(in_front({2}, x, 0));
    padded.select(0, 0).copy_(x);
    padded.select(0, 1).narrow(0, 0, d.picks.size(0)).copy_(d.picked_leaves[i]);
    return padded;
  });
}

void add_trees() {
  add_mapped("tree_gather", OURS(d.tree.gather(d.picks)), LEAF(x.index_select(0, d.picks)));
  add_written("tree_scatter_", OURS(d.tree.scatter_(d.picks, d.picked)),
              LEAF(x.index_copy_(0, d.picks, d.picked_leaves[i])));
}

void add_keys() {
  add("construct", OURS(TensorDict(d.flat_items, {d.rows}).get("value")), [](Data& d) {
    Map map(d.names.size());
    for (std::size_t i = 0; i < d.names.size(); ++i) map.emplace(d.names[i], d.leaves[i]);
    return map.at("value");
  });
  add("get", OURS(d.flat.get("value")), OURS(d.map.at("value")));
  add("set", OURS(d.flat.set("value", d.leaves[2]).get("value")),
      OURS((d.map.insert_or_assign("value", d.leaves[2]), d.map.at("value"))));
  add("erase_and_set", OURS(d.flat.erase("obs").set("obs", d.leaves[0]).get("obs")),
      OURS((d.map.erase("obs"), d.map.emplace("obs", d.leaves[0]), d.map.at("obs"))));
  add("rename_key", OURS(d.flat.rename_key("obs", "seen").rename_key("seen", "obs").get("obs")), [](Data& d) {
    for (const auto& [from, to] : {std::pair{"obs", "seen"}, {"seen", "obs"}}) {
      auto entry = d.map.extract(from);
      entry.key() = to;
      d.map.insert(std::move(entry));
    }
    return d.map.at("obs");
  });
  add("select", OURS(d.flat.select({"obs", "value"}).get("value")),
      OURS(Map{{"obs", d.map.at("obs")}, {"value", d.map.at("value")}}.at("value")));
  add("exclude", OURS(d.flat.exclude({"obs"}).get("value")), [](Data& d) {
    Map map = d.map;
    map.erase("obs");
    return map.at("value");
  });
  add("copy", OURS(d.flat.copy().get("value")), OURS(Map(d.map).at("value")));
  add("update", OURS(d.flat.empty().update(d.flat).get("value")), [](Data& d) {
    Map map;
    for (const auto& [name, leaf] : d.map) map.insert_or_assign(name, leaf);
    return map.at("value");
  });
  add("items", OURS(d.flat.items().size()),
      OURS(std::vector<std::pair<std::string, Tensor>>(d.map.begin(), d.map.end()).size()));
}

}  // namespace

int main(int argc, char** argv) {
#ifdef __GLIBC__
  // Otherwise whichever side happens to have the top of the heap pays a page fault for every 4 kB of its results.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 1 << 30);
#endif
  at::set_num_threads(1);
  benchmark::Initialize(&argc, argv);
  for (const auto add_family : {add_indexing, add_writing, add_shapes, add_values, add_joins, add_trees, add_keys}) {
    add_family();
  }
  benchmark::RunSpecifiedBenchmarks();
}
