#include <tensordict/core/ops.h>
#include <tensordict/core/tree.h>

#include <ATen/ATen.h>

#include <random>

#include "support/errors.h"

namespace tensordict::forest_test {

namespace {

std::vector<int64_t> numbers(const at::Tensor& tensor) {
  return {tensor.const_data_ptr<int64_t>(), tensor.const_data_ptr<int64_t>() + tensor.numel()};
}

TensorDict numbered(int64_t x) { return TensorDict({{"x", at::full({}, x, at::kLong)}, {"y", at::zeros({2})}}, {}); }

/// Some nodes have been erased, so ids are no rows, and siblings do not lie in the order of their rows.
Tree churned_tree(std::uint32_t seed) {
  std::mt19937 random(seed);
  Tree tree(numbered(0), 200);
  for (int64_t i = 1; i < 200; ++i) {
    const NodeId some = numbers(tree.nodes())[random() % tree.size()];
    i % 5 == 0 && tree.depth(some) > 2 ? tree.erase(some) : void(tree.add_child(some, i, numbered(i)));
  }
  return tree;
}

void check_links(const Tree& tree, const TensorDict& forest) {
  const std::vector<int64_t> ids = numbers(forest.get("id")), parents = numbers(forest.get("parent"));
  CHECK(equal(forest.exclude({"id", "parent"}), tree.gather(forest.get("id"))));
  for (std::size_t row = 0; row < ids.size(); ++row) {
    if (parents[row] >= 0) CHECK(ids[parents[row]] == tree.parent(ids[row]));
  }
}

}  // namespace

TEST_CASE("gather_subtrees gives one tree for each id, even where they overlap") {
  for (std::uint32_t seed = 0; seed < 3; ++seed) {
    const Tree tree = churned_tree(seed);
    const std::vector<int64_t> all = numbers(tree.nodes()), tops{all[1], all[2], all[0], all.back(), all[1]};
    const TensorDict forest = tree.gather_subtrees(at::tensor(tops));
    std::vector<TensorDict> trees;
    for (const NodeId top : tops) {
      trees.push_back(tree.gather_subtrees(at::full({}, top, at::kLong)));
      CHECK(trees.back().get("id").equal(tree.nodes(top)));
    }
    CHECK(equal(forest, cat_forests(trees)));
    CHECK(numbers(forest.get("id").masked_select(forest.get("parent").lt(0))) == tops);
    check_links(tree, forest);
  }
}

TEST_CASE("gather_ancestors gives the nodes of the paths once, depth first") {
  for (std::uint32_t seed = 0; seed < 3; ++seed) {
    const Tree tree = churned_tree(seed);
    at::manual_seed(seed);
    const at::Tensor ends = tree.nodes().index({at::randint(tree.size(), {4, 5})});
    const std::vector<int64_t> on_paths = numbers(tree.gather_paths(ends).ids);
    std::vector<int64_t> wanted = numbers(tree.nodes());
    std::erase_if(wanted, [&](NodeId id) { return std::ranges::count(on_paths, id) == 0; });
    const TensorDict forest = tree.gather_ancestors(ends);
    CHECK(numbers(forest.get("id")) == wanted);
    CHECK(forest.get("parent").lt(0).sum().item<int64_t>() == 1);
    check_links(tree, forest);
  }
}

TEST_CASE("Forests take keys and no ids, and refuse what is not there or would be lost") {
  const Tree tree = churned_tree(0);
  const at::Tensor root = at::tensor({tree.root().id()}), none = at::empty({0}, at::kLong);
  CHECK(tree.gather_ancestors(root, {"y"}).keys() == Keys{"y", "parent", "id"});
  CHECK(tree.gather_ancestors(none).size(0) == 0);
  CHECK(tree.gather_subtrees(none).size(0) == 0);
  CHECK_ERROR(KeyError, "gather_subtrees", tree.gather_subtrees(root, {"z"}));
  CHECK_ERROR(TreeError, "gather_ancestors: id -1", tree.gather_ancestors(at::tensor({kNoNode})));
  const Tree with_id(numbered(0).set("id", at::ones({})), 1);
  CHECK_ERROR(KeyError, "has its own \"id\"", with_id.gather_subtrees(root));
  CHECK(with_id.gather_subtrees(root, {"x"}).size(0) == 1);

  const TensorDict good = tree.gather_ancestors(root, {"x"});
  CHECK_ERROR(TreeError, "forest 0: the parent of row 0 is 1",
              cat_forests({good.copy().set("parent", at::ones({1}, at::kLong)), good}));
  CHECK_ERROR(KeyError, "forest 1: a forest needs \"parent\"", cat_forests({good, good.exclude({"parent"})}));
  CHECK_ERROR(ShapeError, "at least one", cat_forests({}));
}

}  // namespace tensordict::forest_test
