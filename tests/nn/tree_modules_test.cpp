#include <tensordict/core/tree.h>
#include <tensordict/nn/make_module.h>

#include "support/errors.h"

namespace tensordict::tree_modules_test {

TEST_CASE("a module run on a node may write its fields, and new keys only elsewhere") {
  const Node root = make_tree(TensorDict({{"x", torch::ones({3})}}, {}), 1);
  const ModulePtr both = make_module([](const at::Tensor& x) { return std::tuple(x * 2, x * 3); }, {"x"}, {"x", "y"});
  CHECK_ERROR(LockedError, "\"y\"", both->forward(root));
  CHECK(both->forward(root, TensorDict({}, {})).get("y").equal(torch::full({3}, 3.0)));
  CHECK(root.get("x").equal(torch::ones({3})));

  make_module([](const at::Tensor& x) { return x * 2; }, {"x"}, {"x"})->forward(root);
  CHECK(root.get("x").equal(torch::full({3}, 2.0)));
}

}  // namespace tensordict::tree_modules_test
