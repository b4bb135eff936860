#include <tensordict/core/io.h>

#include <sstream>

#include "sample.h"
#include "support/errors.h"
#include "support/files.h"

namespace tensordict::testing::tree_paths_test {

namespace {

TensorDict filled(double value) { return TensorDict({{"data", torch::full({2, 3}, value)}}, {2}); }

template <class T>
std::string printed(const T& value) {
  std::ostringstream stream;
  stream << value;
  return stream.str();
}

}  // namespace

TEST_CASE("make_tree turns nested tensordicts into children, and to_nested turns them back") {
  const TensorDict nested = filled(0).set("left", filled(1).set("7", filled(2))).set("right", filled(3));
  const Node root = make_tree(nested, 4);
  CHECK(root.tree().size() == 4);
  CHECK(root.tree().keys() == Keys{"data"});
  CHECK(equal(root["left"][7], filled(2)));
  CHECK(equal(root.to_nested(), nested));
  CHECK(equal(root.child("left").to_nested(), nested.get_tensordict("left")));
  root.to_nested().zero_();
  CHECK(equal(root.to_nested(), nested));
  CHECK_ERROR(TreeError, "reserve", make_tree(nested, 3));
  CHECK_ERROR(KeyError, "\"left.data\"", make_tree(filled(0).set("left", TensorDict({}, {2})), 3));
}

TEST_CASE("assigning by path adds a child, or overwrites it and keeps its descendants") {
  const Node root = make_tree(filled(0), 5);
  root["left"] = filled(1);
  root["left"]["right"] = filled(2);
  const Node left = root["left"];
  root["left"] = filled(3);
  root[4] = root["left"]["right"];
  root[{"left", "right", "data"}] = torch::full({2, 3}, 5.0);
  root[4][0] = left;
  CHECK(left == root.child("left"));
  CHECK(equal(root.to_nested(),
              filled(0).set("left", filled(3).set("right", filled(5))).set("4", filled(2).set("0", filled(3)))));
  CHECK(root.contains({"4", "0", "data"}));
  CHECK_FALSE(root.contains({"4", "1"}));
}

TEST_CASE("a subtree is assigned whole or not at all") {
  const Node root = make_tree(filled(0).set("a", filled(1)), 4);
  const TensorDict before = root.to_nested();
  CHECK_ERROR(TreeError, "reserve", root["a"] = filled(9).set("b", filled(9).set("c", filled(9).set("d", filled(9)))));
  CHECK_ERROR(TypeError, "a.c.data", root["a"] = filled(9).set("b", filled(9)).set("c", filled(9).to(at::kHalf)));
  CHECK(equal(root.to_nested(), before));
  root["a"] = filled(2).set("b", filled(3));
  CHECK(equal(root["a"]["b"], filled(3)));
}

TEST_CASE("assigning below a missing parent, or a child named like a field, is an error") {
  const Node root = make_tree(filled(0).set("left", filled(1)), 5);
  CHECK_ERROR(TreeError, "whose children are left", root["right"]["left"] = filled(2));
  CHECK_ERROR(TreeError, "field", root["data"] = filled(2));
  CHECK_ERROR(TypeError, "is a node", root["left"] = torch::ones({2, 3}));
  CHECK_ERROR(LockedError, "\"other\"", root["other"] = torch::ones({2, 3}));
  CHECK_ERROR(ShapeError, "a node has [2]", root["x"] = filled(2).set_batch_size({}));
  CHECK(root.tree().size() == 2);
  Tree numeric(TensorDict({{"3", torch::ones({})}}, {}), 2);
  CHECK_ERROR(TreeError, "field", numeric.add_child(numeric.root().id(), 3, numeric.root()));
}

TEST_CASE_METHOD(SampleTree, "get_multiple_items stacks fields relative to its node") {
  const Node a = tree.node(n1);
  CHECK(a.get_multiple_items({{"-1", "stats", "n"}, {"stats", "n"}, {"a long name", "0", "stats", "n"}})
            .equal(longs({4, 1, 5})));
  CHECK_ERROR(KeyError, "at least one", a.get_multiple_items({}));
  CHECK_ERROR(TreeError, "of \"a\", whose children are a long name, -1",
              tree.root().get_multiple_items({"obs", {"a", "b", "obs"}}));
  CHECK_ERROR(KeyError, "obs", a.get_multiple_items({{"-1", "ops"}}));
  CHECK_ERROR(TypeError, "is a node", a.get_multiple_items({"-1"}));
  CHECK_ERROR(TypeError, "nested tensordict", a.get_multiple_items({"stats"}));
}

TEST_CASE("paths that end in different fields are stacked only if those agree") {
  const TensorDict fields(
      {{"a", torch::zeros({2})}, {"b", torch::ones({2})}, {"wide", torch::ones({3})}, {"int", longs({1, 2})}}, {});
  const Node root = make_tree(fields, 2);
  root["x"] = fields.apply([](const at::Tensor& leaf) { return leaf * 5; });
  CHECK(root.get_multiple_items({"a", {"x", "b"}}).equal(torch::tensor({{0.F, 0.F}, {5.F, 5.F}})));
  CHECK_ERROR(ShapeError, "\"a\" is float32 [2] on cpu, but \"x.wide\" is float32 [3]",
              root.get_multiple_items({"a", {"x", "wide"}}));
  CHECK_ERROR(TypeError, "\"a\" is float32 [2] on cpu, but \"int\" is int64", root.get_multiple_items({"a", "int"}));
}

TEST_CASE("a tree stores values detached, by every way in") {
  const TensorDict tracked({{"data", torch::ones({2}, torch::requires_grad()) * 2}}, {});
  Tree tree(tracked, 4);
  const NodeId child = tree.add_child(tree.root().id(), 0, tracked);
  tree.add_children(child, longs({0}), tracked);
  tree.root()["x"] = tracked;
  tree.root().tensordict().update(tracked).update_(tracked);
  tree.scatter_(tree.nodes(), tracked).scatter_add_(tree.nodes(), tracked);
  tree.root().apply_([&](const at::Tensor& field) { return field * tracked.get("data"); });
  CHECK_FALSE(tree.root().get("data").requires_grad());
  CHECK(tree.gather(tree.nodes()).get("data").equal(torch::full({4, 2}, 8.0)));
}

TEST_CASE_METHOD(SampleTree, "a node is a tensordict that writes through and whose keys are fixed") {
  TensorDict view = tree.node(n2);
  CHECK(view.kind() == Kind::Sub);
  CHECK_ERROR(LockedError, "\"hidden\"", view.set("hidden", torch::ones({})));
  CHECK_THROWS_AS(view.erase("obs"), LockedError);
  CHECK_THROWS_AS(view.unlock_(), LockedError);
  CHECK(is_unchanged());
  view.set("obs", torch::full({3}, 7.0));
  tree.root()[5]["stats"]["n"] = torch::full({}, 7);
  CHECK(equal(tree.gather(longs({n2})), numbered(longs({7}))));
  CHECK(equal(tree.root()[5]["stats"], numbered(7).get_tensordict("stats")));
}

TEST_CASE("a node and its tensordict keep their tree alive") {
  const TensorDict view = make_tree(filled(0).set("a", filled(1)), 2)["a"];
  CHECK(equal(view, filled(1)));
}

TEST_CASE_METHOD(SampleTree, "apply_ changes a subtree and nothing else") {
  CHECK_THROWS_AS(tree.node(n1).apply_([](const at::Tensor& field) { return field.to(at::kFloat) * 2; }), TypeError);
  CHECK(is_unchanged());
  tree.node(n1).apply_([](const at::Tensor& field) { return field * 10; });
  CHECK(equal(tree.gather(tree.nodes()), numbered(longs({0, 10, 30, 50, 40, 2}))));
}

TEST_CASE("only the usual spelling of an integer is that integer") {
  CHECK(Label("-12") == Label(-12));
  CHECK(Label("0").integer() == 0);
  for (const char* name : {"007", "-0", "+1", "-", "1 ", "9223372036854775808"}) CHECK(Label(name).str() == name);
  CHECK_ERROR(TypeError, "is a name", Label("-0").integer());
}

TEST_CASE_METHOD(SampleTree, "printing shows the fields and an outline") {
  const std::string fields = "batch_size=[]) {\n  obs: float32 [3]\n  stats.n: int64 []\n}\n";
  CHECK(printed(tree) == "Tree(size=6, capacity=8, " + fields + "- a\n  - a long name\n    - 0\n  - -1\n- 5");
  const Node node = tree.node(n3);
  CHECK(printed(node) == "Node(id=3, depth=2, " + fields + "- 0");
  tree.erase(n3);
  CHECK(printed(node) == "Node(id=3, erased)");
  tree.reserve(1000);
  tree.add_children(n2, torch::arange(900), numbered(0));
  CHECK(printed(tree).ends_with("  - 16\n..."));
}

TEST_CASE_METHOD(SampleTree, "a saved tree keeps its ids, and still refuses erased ones") {
  const TempDir dir;
  tree.erase(n4);
  const NodeId reuser = tree.add_child(n1, "b", numbered(6));
  tree.reroot(n1);
  for (const char* name : {"tree.safetensors", "folder"}) {
    save(tree, dir / name);
    Tree loaded = load_tree(dir / name);
    CHECK(loaded.capacity() == 8);
    CHECK(list_of(loaded.nodes()) == std::vector{n1, n3, n5, reuser});
    CHECK(equal(loaded.root().to_nested(), tree.root().to_nested()));
    loaded.add_children(n1, torch::arange(4), numbered(9));
    for (const NodeId erased : {n0, n2, n4}) CHECK_FALSE(loaded.contains(erased));
  }
}

TEST_CASE_METHOD(SampleTree, "a tree saved in format 1 still loads") {
  const Tree loaded = load_tree("tests/fixtures/tree/version1.safetensors");
  CHECK(loaded.nodes().equal(tree.nodes()));
  CHECK(equal(loaded.root().to_nested(), tree.root().to_nested()));
}

TEST_CASE_METHOD(SampleTree, "a damaged tree file is refused with the reason") {
  const TempDir dir;
  save(tree, dir / "good.safetensors");
  const auto load_with = [&](const Key& key, const Value& value) {
    save(load(dir / "good.safetensors").set(key, value), dir / "bad.safetensors");
    return load_tree(dir / "bad.safetensors");
  };
  CHECK_ERROR(IoError, "version 2", load_with("tree_version", torch::full({}, 2)));
  CHECK_ERROR(IoError, "capacity", load_with("capacity", torch::full({}, 5)));
  CHECK_ERROR(IoError, "capacity", load_with("capacity", torch::full({}, INT64_MAX)));
  CHECK_ERROR(IoError, "twice", load_with("ids", longs({0, 1, 3, 5, 4, 4})));
  CHECK_ERROR(IoError, "generations", load_with("ids", longs({0, 1, 3, 5, 4, 99})));
  CHECK_ERROR(IoError, "generations", load_with("generations", torch::full({6}, -1, at::kInt)));
  CHECK_ERROR(IoError, "after its parent", load_with("parents", longs({-1, 3, 1, 3, 1, 0})));
  CHECK_ERROR(IoError, "int64 [6]", load_with("parents", longs({-1})));
  CHECK_ERROR(IoError, "within", load_with("name_lengths", longs({0, 1, 99, 0, 0, 0})));
  CHECK_ERROR(IoError, "sibling", load_with("names", torch::full({12}, '5', at::kByte)));
  CHECK_ERROR(IoError, "6 nodes", load_with("values", numbered(longs({1}))));
  save(numbered(1), dir / "plain.safetensors");
  CHECK_ERROR(IoError, "not a saved tree", load_tree(dir / "plain.safetensors"));
}

}  // namespace tensordict::testing::tree_paths_test
