// Tensors whose bytes are not their values, through every kernel that touches memory.

#include <tensordict/core/collate.h>
#include <tensordict/core/io.h>
#include <tensordict/core/support/raw_memory.h>
#include <tensordict/core/tree.h>

#include <c10/util/ScopeExit.h>
#include <catch2/generators/catch_generators.hpp>
#include <torch/csrc/autograd/forward_grad.h>

#include "support/errors.h"
#include "support/files.h"

namespace tensordict::testing::raw_memory_test {

using at::indexing::Slice;

namespace {

at::Tensor longs(at::IntArrayRef numbers) { return at::tensor(numbers, at::kLong); }

TensorDict holding(const at::Tensor& leaf) { return {{{"a", leaf}}, {leaf.size(0)}}; }

/// A tensor [4, 3] of that sort, and its values in plain memory.
std::pair<at::Tensor, at::Tensor> unusual(std::string_view sort) {
  const at::Tensor real = at::arange(1.0, 13.0).view({4, 3});
  if (sort == "negated") return {at::_neg_view(real.clone()), -real};
  if (sort == "conjugated") return {at::complex(real, real).conj(), at::complex(real, -real)};
  return {at::_efficientzerotensor({4, 3}, at::kFloat), at::zeros({4, 3})};
}

}  // namespace

#define EACH_SORT GENERATE(as<std::string_view>(), "negated", "conjugated", "zero")

TEST_CASE("only a tensor whose bytes are its values is plain memory") {
  using tensordict::detail::is_plain_memory;
  const at::Tensor plain = at::ones({2, 2});
  for (const at::Tensor& tensor : {plain, plain.t(), plain.clone().requires_grad_()}) CHECK(is_plain_memory(tensor));
  for (const at::Tensor& tensor : {at::Tensor(), plain.to_sparse(), plain.to(at::kMeta), unusual(EACH_SORT).first}) {
    CHECK_FALSE(is_plain_memory(tensor));
  }
}

TEST_CASE("negated, conjugated and zero tensors are read by their values") {
  const auto [leaf, values] = unusual(EACH_SORT);
  const TensorDict td = holding(leaf);
  const at::Tensor picks = longs({3, 0, 1, 2});
  CHECK(td.index({picks}).get("a").equal(values.index({picks})));
  CHECK(Collate().apply_batch({td, td}).get("a").equal(at::stack({values, values})));
  CHECK(cat({holding(values), td}).get("a").equal(at::cat({values, values})));
  CHECK(pad_sequence({td, td.index({Slice(2)})})
            .values.get("a")
            .equal(at::pad_sequence({values, values.slice(0, 2)}, true)));

  TensorDict target = holding(at::ones_like(values));
  CHECK(target.update_(td).get("a").equal(values));
  CHECK(target.fill_(1).index_put_({2}, td[1]).get("a")[2].equal(values[1]));
  CHECK(target.fill_(1).index_put_({picks}, td).get("a").index({picks}).equal(values));
  CHECK(td.copy().share_memory_().get("a").equal(values));

  const TempDir folder;
  for (const char* name : {"file.safetensors", "folder"}) {
    save(td, folder / name);
    CHECK(load(folder / name).get("a").equal(values));
  }

  Tree tree(td[0], 5);
  const at::Tensor ids = tree.add_children(tree.root().id(), picks, td);
  CHECK(tree.scatter_add_(ids, td).gather(ids).get("a").equal(values * 2));
  CHECK(tree.scatter_(ids, td).gather(ids).get("a").equal(values));
}

TEST_CASE("negated and conjugated tensors are written by their values") {
  auto [leaf, values] = unusual(GENERATE(as<std::string_view>(), "negated", "conjugated"));
  TensorDict td = holding(leaf);
  const at::Tensor picks = longs({3, 0, 1, 2});
  CHECK(td.update_(holding(values * 2)).get("a").equal(values * 2));
  CHECK(td.index_put_({1}, holding(values)[0]).get("a")[1].equal(values[0]));
  CHECK(td.index_put_({picks}, holding(values)).get("a").index({picks}).equal(values));
  CHECK(td.masked_fill_(picks.ge(0), 3).get("a").eq(3).all().item<bool>());
  Tree tree(holding(values)[0], 5);
  CHECK(tree.gather_out(td, tree.add_children(tree.root().id(), picks, holding(values))).get("a").equal(values));
}

TEST_CASE("a write into a zero tensor is refused before any other entry changes") {
  TensorDict td({{"first", at::zeros({4})}, {"a", unusual("zero").first}}, {4});
  CHECK_ERROR(TypeError, "zero tensors", td.fill_(1));
  CHECK(td.get("first").equal(at::zeros({4})));
}

TEST_CASE("negated and zero tensors serve as indices and as node ids") {
  const at::Tensor values = at::arange(4.0);
  const at::Tensor zeros = at::_efficientzerotensor({2}, at::kLong);
  CHECK(holding(values).index({at::_neg_view(longs({-1, -2}))}).get("a").equal(values.slice(0, 1, 3)));
  CHECK(holding(values + 1).index({zeros}).get("a").equal(at::ones({2})));
  Tree tree(holding(values)[3], 2);
  const NodeId child = tree.add_child(tree.root().id(), 0, holding(values)[2]);
  REQUIRE(tree.root().id() == 0);
  CHECK(tree.gather(zeros).get("a").equal(at::full({2}, 3.0)));
  CHECK(tree.gather(at::_neg_view(longs({-child}))).get("a").equal(at::full({1}, 2.0)));
}

TEST_CASE("picking and joining keep forward-mode tangents") {
  const std::uint64_t level = torch::autograd::ForwardADLevel::get_next_idx();
  const auto leave = c10::make_scope_exit([&] { torch::autograd::ForwardADLevel::release_idx(level); });
  const at::Tensor tangent = at::arange(4.0);
  const TensorDict td = holding(at::_make_dual(at::ones({4}), tangent, static_cast<int64_t>(level)));
  const auto has_tangent = [&](const TensorDict& result, const at::Tensor& wanted) {
    const at::Tensor found = result.get("a")._fw_grad(level);
    return found.defined() && found.equal(wanted);
  };
  CHECK(has_tangent(td.index({longs({2, 1})}), tangent.index({longs({2, 1})})));
  CHECK(has_tangent(cat({td, td}), at::cat({tangent, tangent})));
}

TEST_CASE("autograd notices every write into a tensor that it has saved") {
  const TensorDict ones = holding(at::ones({2, 3}));
  Tree tree(ones[0], 3);
  const at::Tensor ids = tree.add_children(tree.root().id(), longs({0, 1}), ones);
  TensorDict td = ones.clone();
  const auto is_noticed = [](const at::Tensor& saved, const std::function<void()>& write) {
    const at::Tensor loss = (at::ones_like(saved).requires_grad_() * saved).sum();
    write();
    CHECK_THROWS_WITH(loss.backward(), Catch::Matchers::ContainsSubstring("modified by an inplace operation"));
  };
  is_noticed(td.get("a"), [&] { td.update_(ones); });
  is_noticed(td.get("a"), [&] { td[1] = ones[0]; });
  is_noticed(td.get("a"), [&] { td[longs({1, 0})] = ones; });
  is_noticed(td.get("a"), [&] { stack_out(td, ones.unbind()); });
  is_noticed(td.get("a"), [&] { tree.gather_out(td, ids); });
  is_noticed(tree.root().get("a"), [&] { tree.scatter_(ids, ones); });
  is_noticed(tree.root().get("a"), [&] { tree.scatter_add_(ids, ones); });
  is_noticed(tree.root().get("a"), [&] { tree.root().set("a", at::ones({3})); });
}

}  // namespace tensordict::testing::raw_memory_test
