#include <tensordict/core/tree/state.h>

#include <c10/core/InferenceMode.h>

#include <thread>

#include "sample.h"
#include "support/allocations.h"
#include "support/errors.h"

namespace tensordict::testing::tree_ids_test {

TEST_CASE("exactly n_nodes nodes fit in a tree") {
  for (const int64_t n_nodes : {1, 2, 3, 63, 64, 65, 2047, 2048, 2049}) {
    Tree tree(numbered(0), n_nodes);
    const TensorDict value = numbered(1);
    for (int64_t i = 1; i < n_nodes; ++i) tree.add_child(tree.root().id(), i, value);
    CHECK(tree.size() == n_nodes);
    CHECK_ERROR(TreeError, "reserve", tree.add_child(tree.root().id(), 0, value));
  }
  CHECK_ERROR(TreeError, "n_nodes is 0", Tree(numbered(0), 0));
  CHECK_ERROR(TreeError, "must be from 1", Tree(numbered(0), int64_t{1} << 40));
}

TEST_CASE("a tree's fields keep their dtype, exact values and node batch") {
  const auto make = [](int64_t n) {
    return TensorDict({{"big", torch::full({2}, (int64_t{1} << 60) + n)},
                       {"flag", torch::full({2, 3}, n == 1)},
                       {"half", torch::full({2, 5}, n, at::kBFloat16)},
                       {"none", torch::zeros({2, 0})},
                       {"inner", TensorDict({{"x", torch::full({2, 4}, n, at::kByte)}}, {2, 4})}},
                      {2});
  };
  Tree tree(make(0), 2);
  const NodeId child = tree.add_child(tree.root().id(), 0, make(1));
  CHECK(equal(tree.gather(longs({child, tree.root().id()})), stack({make(1), make(0)})));
  CHECK(equal(tree.node(child), make(1)));
  CHECK(equal(tree.gather_paths(longs({tree.root().id(), child})).values.index({0, 1}), make(0).zero_()));
}

TEST_CASE_METHOD(SampleTree, "a child with a missing, extra or misshapen field uses up no row") {
  CHECK_ERROR(KeyError, "\"stats.n\"", tree.add_child(n0, 9, numbered(9).exclude({{"stats", "n"}})));
  CHECK_ERROR(KeyError, "\"extra\"", tree.add_child(n0, 9, numbered(9).set("extra", torch::ones({}))));
  CHECK_ERROR(ShapeError, "\"obs\"", tree.add_child(n0, 9, numbered(9).set("obs", torch::ones({1}))));
  CHECK_ERROR(TypeError, "\"obs\"", tree.add_child(n0, 9, numbered(9).to(at::kDouble)));
  CHECK_ERROR(ShapeError, "[2]", tree.add_child(n0, 9, numbered(longs({1, 2}))));
  CHECK_ERROR(TreeError, "already has", tree.add_child(n0, "5", numbered(9)));
  CHECK_ERROR(TreeError, "field", tree.add_child(n0, "stats", numbered(9)));
  CHECK_ERROR(KeyError, "empty", tree.add_child(n0, "", numbered(9)));
  CHECK(is_unchanged());
  tree.add_children(n0, longs({8, 9}), numbered(9));
  CHECK(tree.size() == tree.capacity());
}

TEST_CASE_METHOD(SampleTree, "the id and handles of an erased node are refused after its row is reused") {
  const Node handle = tree.node(n2);
  TensorDict view = handle;
  const TensorDict inner = view.get_tensordict("stats");
  tree.erase(n2);
  const NodeId reuser = tree.add_child(n0, 5, numbered(2));
  REQUIRE(tensordict::detail::Topology::row_of(reuser) == tensordict::detail::Topology::row_of(n2));
  CHECK_FALSE(tree.contains(n2));
  CHECK_ERROR(TreeError, "erased", tree.gather(longs({n0, n2})));
  CHECK_ERROR(TreeError, "erased", tree.gather_paths(longs({n2})));
  CHECK_ERROR(TreeError, "erased", tree.scatter_(longs({n0, n2}), numbered(7)));
  CHECK_ERROR(TreeError, "erased", tree.scatter_add_(longs({n0, n2}), numbered(7)));
  CHECK_ERROR(TreeError, "erased", tree.add_child(n2, 0, numbered(7)));
  CHECK_ERROR(TreeError, "erased", tree.erase(n2));
  CHECK_ERROR(TreeError, "erased", tree.reroot(n2));
  CHECK_ERROR(TreeError, "erased", handle.get("obs"));
  CHECK_ERROR(TreeError, "erased", view.get("obs"));
  CHECK_ERROR(TreeError, "erased", view.zero_());
  CHECK_ERROR(TreeError, "erased", inner.get("n"));
  CHECK(is_unchanged());
}

TEST_CASE_METHOD(SampleTree, "numbers that were never ids are refused") {
  tree.erase(n5);
  for (const NodeId id : {kNoNode, NodeId{7}, NodeId{1} << 31, n5 + (NodeId{1} << 32), INT64_MAX, INT64_MIN,
                          INT64_MIN + (NodeId{1} << 32) + n5}) {
    CHECK_THROWS_AS(tree.gather(longs({id})), TreeError);
  }
  CHECK_ERROR(TypeError, "not int64", tree.gather(torch::zeros({1}, at::kInt)));
  CHECK_ERROR(TypeError, "undefined", tree.gather(at::Tensor()));
  CHECK_ERROR(TreeError, "root", tree.erase(n0));
}

TEST_CASE_METHOD(SampleTree, "gather takes ids of any shape and layout, and chosen keys") {
  const at::Tensor ids = longs({n0, n1, n2, n3, n4, n5}).view({2, 3});
  CHECK(equal(tree.gather(ids.t()), numbered(torch::arange(6).view({2, 3}).t())));
  CHECK(equal(tree.gather(ids[1][1]), numbered(4)));
  CHECK(equal(tree.gather(longs({})), numbered(longs({}))));
  CHECK(equal(tree.gather(ids[0], {"stats"}), numbered(longs({0, 1, 2})).exclude({"obs"})));
  CHECK_ERROR(KeyError, "obs", tree.gather(ids, {"ops"}));
  tree.gather(ids).set("new", ids).zero_();
  CHECK(is_unchanged());
}

TEST_CASE_METHOD(SampleTree, "gather_out fills a buffer without allocating") {
  const at::Tensor ids = longs({n5, n0, n5});
  const TensorDict out = numbered(longs({9, 9, 9}));
  const int64_t before = allocations().calls;
  tree.gather_out(out, ids);
  const int64_t after_gather_out = allocations().calls;
  tree.gather(ids);
  CHECK(allocations().calls > after_gather_out);
  CHECK(after_gather_out == before);
  CHECK(equal(out, numbered(longs({5, 0, 5}))));
}

TEST_CASE_METHOD(SampleTree, "gather_out serves any buffer, or leaves it as it was") {
  const TensorDict wide = numbered(torch::full({2, 2}, 9));
  tree.gather_out(wide.sub({at::indexing::Slice(), 1}), longs({n1, n2}));
  CHECK(equal(wide, numbered(longs({9, 1, 9, 2}).view({2, 2}))));

  // The ids lie in the buffer's first leaf, which is written before the second is read.
  const TensorDict chase({{{"stats", "n"}, longs({n3, n1})}, {"obs", torch::zeros({2, 3})}}, {2});
  tree.scatter_(longs({n3}), numbered(1000));
  tree.gather_out(chase, chase.get({"stats", "n"}));
  CHECK(equal(chase, numbered(longs({1000, 1}))));

  TensorDict out = numbered(longs({9}));
  CHECK_ERROR(ShapeError, "[2]", tree.gather_out(out, longs({n0, n1})));
  CHECK_ERROR(KeyError, "other", tree.gather_out(out.copy().set("other", longs({1})), longs({n1})));
  CHECK_ERROR(TypeError, "stats.n", tree.gather_out(out.copy().set({"stats", "n"}, torch::ones({1})), longs({n1})));
  CHECK(equal(out, numbered(longs({9}))));
}

TEST_CASE_METHOD(SampleTree, "paths and children are padded with zeros, false and kNoNode") {
  tree.scatter_(longs({n0}), numbered(7));
  const PaddedNodes paths = tree.gather_paths(longs({n5, n2}));
  CHECK(list_of(paths.ids) == std::vector{n0, n1, n3, n5, n0, n2, kNoNode, kNoNode});
  CHECK(paths.mask.equal(paths.ids != kNoNode));
  CHECK(equal(paths.values, numbered(longs({7, 1, 3, 5, 7, 2, 0, 0}).view({2, 4}))));
  CHECK(list_of(tree.labels(paths.ids[1], -9)) == std::vector<int64_t>{-9, 5, -9, -9});
  CHECK_ERROR(TypeError, "\"a\"", tree.labels(paths.ids));

  const PaddedNodes children = tree.gather_children(longs({n2, n1, n3}), {"obs"});
  CHECK(list_of(children.ids) == std::vector{kNoNode, kNoNode, n3, n4, n5, kNoNode});
  CHECK(equal(children.values, numbered(longs({0, 0, 3, 4, 5, 0}).view({3, 2})).select({"obs"})));
  CHECK(tree.gather_children(longs({n2})).values.batch_size() == at::IntArrayRef{1, 0});
}

TEST_CASE_METHOD(SampleTree, "scatter_ keeps the last repeat, and scatter_add_ counts every one") {
  tree.scatter_(longs({n1, n2, n1}), numbered(longs({10, 20, 30})));
  tree.scatter_add_(longs({n1, n1, n3, n1}).view({2, 2}), numbered(longs({1, 2})));
  CHECK(equal(tree.gather(longs({n1, n2, n3})), numbered(longs({35, 20, 4}))));
  tree.scatter_add_(longs({n2, n2}), tree.node(n2));
  CHECK(equal(tree.node(n2), numbered(60)));
}

TEST_CASE("scatter_add_ adds like index_add for every dtype that can be added") {
  for (const at::ScalarType dtype : {at::kChar, at::kInt, at::kDouble, at::kBFloat16, at::kComplexFloat}) {
    const at::Tensor start = torch::randint(9, {3, 2}).to(dtype);
    const at::Tensor addend = torch::randint(9, {4, 2}).to(dtype);
    Tree tree(TensorDict({{"x", start[0]}}, {}), 3);
    tree.add_children(tree.root().id(), longs({1, 2}), TensorDict({{"x", start.slice(0, 1)}}, {2}));
    const at::Tensor places = longs({2, 0, 2, 2});
    tree.scatter_add_(tree.nodes().index_select(0, places), TensorDict({{"x", addend}}, {4}));
    CHECK(tree.gather(tree.nodes()).get("x").equal(start.index_add(0, places, addend)));
  }
  const TensorDict flagged({{"x", torch::ones({})}, {"flag", torch::ones({}, at::kBool)}}, {});
  Tree tree(flagged, 1);
  CHECK_ERROR(TypeError, "\"flag\" is bool", tree.scatter_add_(tree.nodes(), flagged));
  CHECK(equal(tree.root(), flagged));
}

TEST_CASE_METHOD(SampleTree, "a scatter that fails writes nothing") {
  const TensorDict mistyped = numbered(9).set({"stats", "n"}, torch::ones({}));
  CHECK_ERROR(TypeError, "stats.n", tree.scatter_(longs({n1}), mistyped));
  CHECK_ERROR(TypeError, "stats.n", tree.scatter_add_(longs({n1}), mistyped));
  CHECK_ERROR(KeyError, "\"z\"", tree.scatter_add_(longs({n1}), numbered(9).set("z", torch::ones({}))));
  CHECK_ERROR(ShapeError, "[3]", tree.scatter_add_(longs({n1, n2}), numbered(longs({1, 2, 3}))));
  CHECK(is_unchanged());
}

TEST_CASE_METHOD(SampleTree, "add_children broadcasts parents and labels, and adds all or none") {
  CHECK_ERROR(TreeError, "reserve", tree.add_children(n2, longs({0, 1, 2}), numbered(9)));
  CHECK_ERROR(TreeError, "already has", tree.add_children(n2, longs({0, 0}), numbered(9)));
  CHECK_ERROR(ShapeError, "[3]", tree.add_children(n2, longs({0, 1}), numbered(longs({1, 2, 3}))));
  CHECK_ERROR(ShapeError, "broadcast", tree.add_children(longs({n2, n4}), longs({0, 1, 2}), numbered(9)));
  CHECK(is_unchanged());
  tree.reserve(12);
  const TensorDict values = numbered(torch::arange(10, 16).view({2, 3}));
  const at::Tensor ids = tree.add_children(longs({n2, n4}).view({2, 1}), longs({7, 8, 9}), values);
  CHECK(equal(tree.gather(ids), values));
  CHECK(tree.children(n4) == list_of(ids[1]));
  CHECK(tree.labels(ids).equal(longs({7, 8, 9}).expand({2, 3})));
  CHECK(tree.add_children(longs({}), longs({}), numbered(longs({}))).numel() == 0);
}

TEST_CASE_METHOD(SampleTree, "ids and the tensordicts of nodes survive reserve") {
  TensorDict stats = tree.node(n3).tensordict().get_tensordict("stats");
  tree.reserve(2);
  CHECK(tree.capacity() == 8);
  tree.reserve(100);
  CHECK(tree.capacity() == 100);
  CHECK(is_unchanged());
  stats.fill_(42);
  CHECK(tree.node(n3).get({"stats", "n"}).item<int64_t>() == 42);
}

TEST_CASE_METHOD(SampleTree, "a clone has the same ids and its own nodes") {
  Tree copy = tree.clone();
  CHECK(equal(copy.gather(tree.nodes()), tree.gather(tree.nodes())));
  copy.scatter_(longs({n1}), numbered(9)).erase(n3);
  CHECK(is_unchanged());
}

TEST_CASE_METHOD(SampleTree, "a tree moves to another device with its ids") {
  const Tree moved = tree.to(at::kMeta);
  CHECK(moved.node(n5).get("obs").is_meta());
  CHECK(moved.nodes().equal(tree.nodes()));
}

TEST_CASE_METHOD(SampleTree, "a field that the row kernel may not touch is gathered by ATen, detached") {
  tree.root().get("obs").add_(torch::zeros({3}, torch::requires_grad()));
  REQUIRE(tree.root().get("obs").requires_grad());
  const TensorDict paths = tree.gather_paths(longs({n3, n2})).values;
  CHECK_FALSE(paths.get("obs").requires_grad());
  CHECK(equal(paths, numbered(longs({0, 1, 3, 0, 2, 0}).view({2, 3}))));
  CHECK(equal(tree.gather_out(numbered(9), longs({n4})[0]), numbered(4)));
  CHECK(tree.root().get_multiple_items({{"5", "obs"}}).equal(torch::full({1, 3}, 2.0)));
}

TEST_CASE("a tree made in inference mode can be changed outside it") {
  Tree tree = [] {
    const c10::InferenceMode inference;
    return Tree(numbered(0), 2);
  }();
  CHECK(equal(tree.node(tree.add_child(tree.root().id(), 0, numbered(1))), numbered(1)));
}

TEST_CASE_METHOD(SampleTree, "threads may write separate nodes") {
  std::vector<std::thread> threads;
  for (const NodeId id : {n1, n2, n3}) {
    threads.emplace_back([this, id] {
      for (int i = 0; i < 200; ++i) tree.scatter_add_(longs({id}), numbered(1)).gather(longs({n0, id}));
    });
  }
  for (std::thread& thread : threads) thread.join();
  CHECK(equal(tree.gather(longs({n1, n2, n3})), numbered(longs({201, 202, 203}))));
}

TEST_CASE("a node with 100,000 children keeps its books in 64 bytes a node") {
  // One more than a power of two leaves the table of children as empty as it gets.
  constexpr int64_t kChildren = (1 << 17) + 1;
  Tree tree(numbered(0), kChildren + 1);
  const at::Tensor labels = torch::arange(kChildren) * 1024;
  const at::Tensor ids = tree.add_children(tree.root().id(), labels, numbered(labels));
  CHECK(tensordict::detail::TreeAccess::state(tree).topology.bytes() <= 64 * kChildren);
  CHECK(tree.find_child(tree.root().id(), int64_t{99'999} * 1024) == ids[99'999].item<int64_t>());
  CHECK(tree.leaves().equal(ids));
  tree.reroot(ids[7].item<int64_t>());
  CHECK(tree.size() == 1);
}

TEST_CASE("no operation recurses on a chain a million deep") {
  constexpr int64_t kDepth = 1'000'000;
  const TensorDict value({{"x", torch::ones({}, at::kByte)}}, {});
  const int64_t before = allocations().bytes;
  Tree tree(value, kDepth + 1);
  CHECK(allocations().bytes - before <= 64 * kDepth);
  NodeId last = tree.root().id();
  for (int64_t i = 0; i < kDepth; ++i) last = tree.add_child(last, 0, value);
  CHECK(tree.depth(last) == kDepth);
  CHECK(list_of(tree.leaves()) == std::vector{last});
  const PaddedNodes path = tree.gather_paths(longs({last}));
  CHECK(path.values.get("x").sum().item<int64_t>() == kDepth + 1);
  CHECK_ERROR(TreeError, "too deep", tree.root().to_nested());
  tree.reroot(path.ids[0][kDepth / 2].item<int64_t>());
  CHECK(tree.depth(last) == kDepth / 2);
  tree.erase(tree.children(tree.root().id())[0]);
  CHECK(tree.size() == 1);
}

}  // namespace tensordict::testing::tree_ids_test
