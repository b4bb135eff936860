#pragma once

#include <tensordict/core/ops.h>
#include <tensordict/core/tree.h>

#include <torch/types.h>

namespace tensordict::testing {

inline at::Tensor longs(const std::vector<int64_t>& values) { return torch::tensor(values, at::kLong); }

inline std::vector<int64_t> list_of(const at::Tensor& tensor) {
  const at::Tensor flat = tensor.contiguous();
  return {flat.const_data_ptr<int64_t>(), flat.const_data_ptr<int64_t>() + flat.numel()};
}

/// A node for each of `numbers`, all of whose fields hold that number.
inline TensorDict numbered(const at::Tensor& numbers) {
  const at::Tensor obs = torch::stack({numbers, numbers, numbers}, -1).to(at::kFloat);
  return TensorDict({{"obs", obs}, {{"stats", "n"}, numbers.clone()}}, numbers.sizes());
}
inline TensorDict numbered(int64_t number) { return numbered(torch::scalar_tensor(number, at::kLong)); }

/// Node 0 has children 1 ("a") and 2 (5); node 1 has 3 ("a long name") and 4 (-1); node 3 has 5 (0).
struct SampleTree {
  Tree tree{numbered(0), 8};
  NodeId n0 = tree.root().id();
  NodeId n1 = tree.add_child(n0, "a", numbered(1));
  NodeId n2 = tree.add_child(n0, 5, numbered(2));
  NodeId n3 = tree.add_child(n1, "a long name", numbered(3));
  NodeId n4 = tree.add_child(n1, -1, numbered(4));
  NodeId n5 = tree.add_child(n3, 0, numbered(5));

  bool is_unchanged() const { return equal(tree.gather(tree.nodes()), numbered(longs({0, 1, 3, 5, 4, 2}))); }
};

}  // namespace tensordict::testing
