#include <tensordict/core/io.h>
#include <tensordict/core/ops.h>
#include <tensordict/core/tree.h>

#include <ATen/ops/ones.h>

using namespace tensordict;

int main() {
  const TensorDict row({{"a", at::ones({2})}}, {});
  Tree tree(row, 2);
  tree.add_child(tree.root().id(), "child", row);
  save(tree.gather(tree.leaves()), "leaves.safetensors");
  return equal(load("leaves.safetensors"), stack({row})) ? 0 : 1;
}
