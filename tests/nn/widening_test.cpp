#include <tensordict/nn/linear.h>
#include <tensordict/nn/simd/targets.h>

#include <ATen/ATen.h>
#include <catch2/catch_test_macros.hpp>

#include <limits>

namespace tensordict::widening_test {
namespace {

void check_widening(at::ScalarType stored) {
  at::manual_seed(0);
  for (const int64_t rows : {1, 2, 7, 70}) {
    for (const int64_t depth : {1, 15, 48, 101}) {
      for (const int64_t columns : {1, 4, 11, 700}) {
        CAPTURE(stored, rows, depth, columns);
        const at::Tensor input = at::randn({1, rows, depth});
        const at::Tensor weight = at::randn({columns, depth}).to(stored);
        weight[-1][-1] = std::numeric_limits<float>::infinity();
        if (columns > 1) weight[1][0] = std::numeric_limits<float>::quiet_NaN();
        const at::Tensor bias = at::randn({columns});
        const at::Tensor wanted = (input.unsqueeze(2).to(at::kDouble) * weight.to(at::kDouble)).sum(-1) + bias;
        const at::Tensor found = fast_linear(input, weight, bias);
        REQUIRE(found.scalar_type() == at::kFloat);
        CHECK(found.to(at::kDouble).allclose(wanted, 1e-5, 2e-5, /*equal_nan=*/true));
      }
    }
  }
}

TEST_CASE("float32 inputs and 16-bit weights give float32's product, on every instruction set") {
  for (const at::ScalarType stored : {at::kBFloat16, at::kHalf}) {
    check_widening(stored);
    detail::for_each_simd_target([&](const char* target) {
      INFO(target);
      check_widening(stored);
    });
  }
}

TEST_CASE("a product with 16-bit weights has gradients") {
  const at::Tensor input = at::randn({3, 5}).requires_grad_();
  const at::Tensor weight = at::randn({4, 5}).to(at::kBFloat16);
  fast_linear(input, weight).sum().backward();
  CHECK(input.grad().allclose(weight.to(at::kFloat).sum(0).expand({3, 5})));
}

}  // namespace
}  // namespace tensordict::widening_test
