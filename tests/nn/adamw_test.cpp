#include <tensordict/core/ops.h>
#include <tensordict/nn/adamw.h>
#include <tensordict/nn/optim/update.h>

#include <catch2/generators/catch_generators.hpp>
#include <torch/optim/adamw.h>

#include <cmath>
#include <limits>

#include "nn/gradients.h"
#include "support/errors.h"

namespace tensordict::adamw_test {
namespace {

using namespace testing;

// A parameter of ones after one clipped step with `grad`, then its first moment.
Tensors after_step(const at::Tensor& grad) {
  const at::Tensor parameter = torch::ones(grad.sizes(), at::kDouble).requires_grad_();
  AdamW optimizer({parameter});
  parameter.mutable_grad() = grad;
  optimizer.step(0.5);
  return {parameter, optimizer.state().get({"0", "exp_avg"})};
}

TEST_CASE("AdamW follows torch::optim::AdamW with clipping, decaying only matrices") {
  at::manual_seed(0);
  // Plain floats have kernels of their own.
  const at::ScalarType dtype = GENERATE(at::kFloat, at::kDouble);
  Tensors ours{leaf({37, 5}), leaf({19}), leaf({3})};
  for (at::Tensor& parameter : ours) parameter = parameter.detach().to(dtype).requires_grad_();
  Tensors theirs;
  for (const at::Tensor& parameter : ours) theirs.push_back(parameter.detach().clone().requires_grad_());
  AdamW fused({ours[0], ours[1], ours[2], ours[0]}, {.lr = 0.01, .beta2 = 0.99, .weight_decay = 0.3});
  const auto options = torch::optim::AdamWOptions(0.01).betas({0.9, 0.99});
  torch::optim::AdamW matrices({theirs[0]}, torch::optim::AdamWOptions(options).weight_decay(0.3));
  torch::optim::AdamW vectors({theirs[1], theirs[2]}, torch::optim::AdamWOptions(options).weight_decay(0));

  for (int step = 0; step < 12; ++step) {
    fused.zero_grad();
    double squares = 0;
    // The last parameter has a gradient only now and then.
    const std::size_t active = step % 3 == 0 ? 3 : 2;
    theirs[2].mutable_grad().reset();
    for (std::size_t i = 0; i < active; ++i) {
      ours[i].mutable_grad() = torch::randn_like(ours[i]) * (step % 2 == 0 ? 1 : 0.01);
      squares += ours[i].grad().square().sum().item<double>();
    }
    for (std::size_t i = 0; i < active; ++i)
      theirs[i].mutable_grad() = ours[i].grad() / std::sqrt(std::max(squares, 1.));
    CHECK(std::abs(fused.step(1) - std::sqrt(squares)) < 1e-4);
    matrices.step();
    vectors.step();
  }
  check_close(ours, theirs, 1e-5);
}

TEST_CASE("AdamW resumes bit for bit, and a bad gradient or state changes nothing") {
  at::manual_seed(0);
  const at::Tensor first = leaf({8, 4});
  AdamW optimizer({first});
  const Keys keys = optimizer.state().keys(Scope::Leaves);
  first.sin().sum().backward();
  optimizer.step();
  CHECK(optimizer.state().keys(Scope::Leaves) == keys);

  const at::Tensor second = first.detach().clone().requires_grad_();
  AdamW resumed({second});
  resumed.load_state(optimizer.state());
  CHECK_ERROR(ShapeError, "exp_avg", resumed.load_state(AdamW({leaf({4})}).state()));
  CHECK_ERROR(KeyError, "need 3", resumed.load_state(TensorDict({}, {})));
  second.mutable_grad() = torch::full({8, 4}, std::numeric_limits<float>::quiet_NaN());
  CHECK(std::isnan(resumed.step(1)));

  second.mutable_grad() = first.grad().clone();
  optimizer.step();
  resumed.step();
  CHECK(first.equal(second));
  CHECK(equal(optimizer.state(), resumed.state()));
  CHECK_ERROR(ConfigError, "beta1", AdamW({first}, {.beta1 = 1}));
}

TEST_CASE("autograd refuses a graph whose tensors AdamW has since written") {
  at::manual_seed(0);
  const at::ScalarType dtype = GENERATE(at::kFloat, at::kDouble);
  const at::Tensor p = torch::randn({4, 3}, dtype).requires_grad_(), idle = leaf({3}), probe = leaf({});
  AdamW optimizer({p, idle});
  const at::Tensor loss = (p * p).sum();
  loss.backward({}, /*retain_graph=*/true);
  const TensorDict state = optimizer.state();
  Tensors stale{loss, (probe * state.get({"0", "exp_avg"})).sum(), (probe * state.get({"0", "exp_avg_sq"})).sum()};
  // The kernels for floats leave the gradient as it is.
  if (dtype == at::kDouble) stale.push_back((probe * p.grad()).sum());
  const at::Tensor unaffected = (idle * idle).sum();
  optimizer.step(0.1);
  for (const at::Tensor& each : stale) {
    CHECK_THROWS_WITH(each.backward(), Catch::Matchers::ContainsSubstring("modified by an inplace operation"));
  }
  CHECK_NOTHROW(unaffected.backward());
}

TEST_CASE("AdamW takes a gradient by its values, however it is held") {
  at::manual_seed(0);
  const at::Tensor grad = torch::randn({5, 7}).to(at::kDouble);
  check_close(after_step(at::_neg_view(-grad)), after_step(grad.clone()), 0);
  check_close(after_step(grad.t().contiguous().t()), after_step(grad.clone()), 0);
  check_close(after_step(grad.to_sparse()), after_step(grad.clone()), 0);
  check_close(after_step(grad.to(at::kFloat)), after_step(grad.clone()), 0);
  check_close(after_step(at::_efficientzerotensor({5, 7})), after_step(torch::zeros({5, 7})), 0);
}

TEST_CASE("a gradient that two parameters share is clipped once") {
  const at::ScalarType dtype = GENERATE(at::kFloat, at::kDouble);
  const at::Tensor a = torch::ones({8}, dtype).requires_grad_(), b = torch::ones({8}, dtype).requires_grad_();
  AdamW optimizer({a, b}, {.beta1 = 0});
  a.mutable_grad() = b.mutable_grad() = torch::ones({8}, dtype);
  optimizer.step(1);
  for (const char* name : {"0", "1"})
    CHECK(optimizer.state().get({name, "exp_avg"}).allclose(torch::full({8}, 0.25, dtype)));
}

TEST_CASE("the norm of half-precision gradients neither overflows nor rounds") {
  for (const at::ScalarType dtype : {at::kHalf, at::kBFloat16}) {
    CAPTURE(dtype);
    const at::Tensor p = torch::ones({1001}, dtype).requires_grad_();
    p.mutable_grad() = torch::full({1001}, 4096, dtype);
    CHECK(std::abs(AdamW({p}, {.lr = 0.25}).step(100) / (4096 * std::sqrt(1001)) - 1) < 1e-6);
    CHECK(p.allclose(torch::full({1001}, 0.75, dtype), 0.01));
  }
}

TEST_CASE("the norm sums the vectors' float32 norms and then the matrices', in float64") {
  at::manual_seed(0);
  Tensors parameters;
  std::array<Tensors, 2> norms;
  for (int64_t i = 0; i < 40; ++i) {
    const at::Tensor& p = parameters.emplace_back(i % 3 == 0 ? leaf({i + 1, 9}) : leaf({i + 1}));
    p.mutable_grad() = torch::randn_like(p) * std::pow(3, i % 11);
    norms.at(p.dim() - 1).push_back(at::linalg_vector_norm(p.grad()));
  }
  const auto squares = [](const Tensors& each) {
    return at::stack(each).to(at::kDouble).square().sum().item<double>();
  };
  CHECK(detail::gradient_norm(parameters) == std::sqrt(squares(norms[0]) + squares(norms[1])));
  CHECK(AdamW({leaf({2})}).step(1) == 0);
}

TEST_CASE("AdamW refuses a parameter that it cannot update before it changes any") {
  at::manual_seed(0);
  const auto step_beside = [](const at::Tensor& parameter, const at::Tensor& grad) {
    const at::Tensor good = torch::ones({2}).requires_grad_();
    good.mutable_grad() = torch::ones({2});
    parameter.mutable_grad() = grad;
    try {
      AdamW({good, parameter}).step();
    } catch (...) {
      CHECK(good.equal(torch::ones({2})));
      throw;
    }
  };
  const at::Tensor ones = torch::ones({4, 3});
  CHECK_ERROR(ShapeError, "gradient of shape [2, 3]", step_beside(leaf({4, 3}), torch::ones({2, 3})));
  CHECK_ERROR(TypeError, "parameter 1 is not plain memory", step_beside(at::_neg_view(ones.clone()), ones));
  CHECK_ERROR(TypeError, "floating-point", step_beside(ones.to(at::kComplexFloat), ones.to(at::kComplexFloat).conj()));
}

}  // namespace
}  // namespace tensordict::adamw_test
