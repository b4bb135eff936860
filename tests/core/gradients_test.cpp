#include <catch2/catch_test_macros.hpp>

#include "core/kinds.h"

namespace tensordict::testing::gradients_test {

using at::indexing::None;
using at::indexing::Slice;

namespace {

/// Runs `op` on a tensordict and on a tensor of the batch's shape, and compares the gradients of a weighted sum.
template <class Op>
void check_gradient(Op op) {
  const auto gradient = [](const std::function<at::Tensor(const at::Tensor&)>& function) {
    const at::Tensor input = torch::ones({3, 4}, torch::requires_grad());
    const at::Tensor output = function(input * 1);
    (output * make_ids(output.sizes())).sum().backward();
    return input.grad();
  };
  const at::Tensor wanted = gradient(op);
  const auto hold = [](const at::Tensor& leaf) { return TensorDict({{{"next", "a"}, leaf}}, leaf.sizes()); };
  const std::vector<std::function<TensorDict(const at::Tensor&)>> kinds{
      hold,
      [&](const at::Tensor& leaf) { return lazy_stack({hold(leaf[0] * 1), hold(leaf[1] * 1), hold(leaf[2] * 1)}); },
      [&](const at::Tensor& leaf) { return hold(leaf.flip(0)).sub({make_ids({3}, 0).flip(0)}); },
      [&](const at::Tensor& leaf) { return hold(leaf.t() * 1).transpose(0, 1); }};
  for (std::size_t kind = 0; kind < kinds.size(); ++kind) {
    CAPTURE(kind);
    CHECK(gradient([&](const at::Tensor& leaf) { return op(kinds[kind](leaf)).get({"next", "a"}); }).equal(wanted));
  }
}

template <class T>
std::vector<T> two(const T& a, const T& b) {
  return {a, b};
}

}  // namespace

#define CHECK_GRADIENT(...) SECTION(#__VA_ARGS__) check_gradient([&]<class T>(const T& x) -> T { return __VA_ARGS__; })

TEST_CASE("gradients flow as they do through a tensor") {
  const at::Tensor picks = at::tensor({2, 0, 2}, at::kLong);
  const at::Tensor mask = make_ids({3, 4}).remainder(3).eq(0);
  CHECK_GRADIENT(x.index({1}));
  CHECK_GRADIENT(x.index({Slice(1), None, Slice(0, 4, 2)}));
  CHECK_GRADIENT(x.index({picks}));
  CHECK_GRADIENT(x.index({Slice(), picks}));
  CHECK_GRADIENT(x.index({picks, picks}));
  CHECK_GRADIENT(x.index({mask}));
  CHECK_GRADIENT(x.gather(1, picks.view({3, 1})));
  CHECK_GRADIENT(x.transpose(0, 1).reshape({2, 6}).unsqueeze(0).expand({2, 2, 6}));
  CHECK_GRADIENT(x.split(3, 1)[1]);
  CHECK_GRADIENT(stack(two(x, x.index({picks})), 0));
  CHECK_GRADIENT(stack(x.unbind(0), 1));
  CHECK_GRADIENT(cat(two(x, x.index({picks})), 0));
  CHECK_GRADIENT(cat(two(x.index({Slice(), picks}), x), 1));
  CHECK_GRADIENT(x.clone().index_put_({picks.slice(0, 1)}, x.index({1})));
  CHECK_GRADIENT(T(x).index_put_({0}, x.index({1}).clone()));
}

TEST_CASE("rows written into a buffer carry their gradients, and detach cuts them") {
  const at::Tensor weight = torch::ones({2}, torch::requires_grad());
  TensorDict buffer({}, {3});
  for (int64_t i = 0; i < 3; ++i) buffer[i] = TensorDict({{"a", weight * i}}, {});
  buffer.get("a").sum().backward();
  CHECK(weight.grad().equal(at::full({2}, 3.0)));
  CHECK_FALSE(buffer.detach().get("a").requires_grad());
}

TEST_CASE("autograd notices a write into a tensor that it has saved") {
  TensorDict td({{"a", at::ones({2})}}, {2});
  const at::Tensor loss = (torch::ones({2}, torch::requires_grad()) * td.get("a")).sum();
  td[0] = TensorDict({{"a", at::zeros({})}}, {});
  CHECK_THROWS_AS(loss.backward(), c10::Error);
}

TEST_CASE("pad_sequence gives the same values with gradients as without") {
  for (const bool tracked : {false, true}) {
    std::vector<at::Tensor> leaves;
    std::vector<TensorDict> sequences;
    for (const int64_t length : {2, 0, 3, 1}) {
      leaves.push_back(at::rand({length, 2}).requires_grad_(tracked));
      sequences.push_back(TensorDict({{"x", leaves.back()}}, {length}));
    }
    const at::Tensor padded = pad_sequence(sequences, -1).values.get("x");
    CHECK(padded.equal(at::pad_sequence(leaves, true, -1)));
    if (!tracked) continue;
    padded.sum().backward();
    CHECK(leaves[0].grad().equal(at::ones({2, 2})));
  }
}

}  // namespace tensordict::testing::gradients_test
