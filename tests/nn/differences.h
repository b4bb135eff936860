#pragma once

// Compares an accelerated module with the same module run eagerly, which is the oracle.

#include <tensordict/nn/accelerate.h>
#include <tensordict/nn/simd/elements.h>

#include <ATen/TensorOperators.h>

#include <functional>

#include "support/errors.h"

namespace tensordict::testing {

using at::Tensor;

/// `y = function(x, weights)`, with weights of the given shapes.
class Custom : public TensorDictModule {
 public:
  using Function = std::function<Tensor(const Tensor& x, Custom& self)>;

  Custom(Function function, const std::vector<std::vector<int64_t>>& shapes = {}, bool is_pure = false,
         const Key& in = "x", const Key& out = "y")
      : TensorDictModule(Keys{in}, Keys{out}), function_(std::move(function)), is_pure_(is_pure) {
    for (const auto& shape : shapes) w.push_back(register_parameter(std::to_string(w.size()), at::randn(shape) / 2));
  }
  bool pure() const override { return is_pure_; }

  std::vector<Tensor> w;
  Tensor mean = register_buffer("mean", at::zeros({6}));
  Tensor variance = register_buffer("variance", at::ones({6}));
  Tensor kept;
  int calls = 0;

 private:
  void compute(TensorDict& td) override {
    ++calls;
    td.set(out_keys()[0], function_(td.get(in_keys()[0]), *this));
  }

  Function function_;
  bool is_pure_;
};

inline void check_near(const Tensor& found, const Tensor& wanted) {
  REQUIRE(found.defined() == wanted.defined());
  if (!wanted.defined()) return;
  REQUIRE(found.sizes() == wanted.sizes());
  REQUIRE(found.dtype() == wanted.dtype());
  const Tensor a = found.detach().to(at::kDouble), b = wanted.detach().to(at::kDouble);
  const double scale = b.numel() > 0 ? b.nan_to_num(0, 0, 0).abs().max().item<double>() : 0;
  if (a.allclose(b, 1e-3, 1e-4 * scale + 1e-5, /*equal_nan=*/true)) return;
  FAIL_CHECK("found " << a.flatten().slice(0, 0, 8) << "\nwanted " << b.flatten().slice(0, 0, 8) << "\napart by "
                      << (a - b).abs().max().item<double>());
}

enum class Way : std::uint8_t { NoGrad, Inference, Autograd, Backward };
inline constexpr std::array kWays{Way::Backward, Way::Autograd, Way::NoGrad, Way::Inference};

/// Two modules that are made alike. Gradients add up from call to call, on both sides.
struct Twins {
  explicit Twins(const std::function<ModulePtr()>& make, std::uint64_t seed = 0) {
    at::manual_seed(seed);
    plain = make();
    at::manual_seed(seed);
    fast = accelerate(make());
  }

  /// Compares the outputs, the gradients, the buffers, the input afterwards and the random state.
  void check(const Tensor& x, Way way) {
    CAPTURE(x.sizes(), static_cast<int>(way), ++turn);
    const bool has_grad = way == Way::Autograd || way == Way::Backward;
    std::array<std::vector<Tensor>, 2> seen;
    for (const int side : {0, 1}) {
      TensorDictModule& module = side == 0 ? *plain : *fast;
      const Tensor input = x.detach().clone().requires_grad_(x.requires_grad() && has_grad);
      TensorDict td({{"x", input}}, {x.size(0)});
      if (gives_forests) td.set("parent", at::full({x.size(0)}, -1, at::kLong));
      at::manual_seed(turn);
      {
        const c10::InferenceMode inference(way == Way::Inference);
        const at::AutoGradMode grad_mode(has_grad);
        way == Way::Backward&& side == 1 ? fast->backward(td, "y") : module.forward(td);
      }
      const Tensor y = td.get("y");
      if (way == Way::Backward && side == 0) y.mean().backward();
      if (way == Way::Autograd) (y * at::arange(y.numel()).cos().view(y.sizes())).sum().backward();
      if (way == Way::Backward && side == 1) CHECK(!y.requires_grad());
      seen[side] = {y, input, input.grad(), at::rand({2})};
      for (const Tensor& weight : module.parameters()) seen[side].insert(seen[side].end(), {weight, weight.grad()});
      for (const Tensor& buffer : module.buffers()) seen[side].push_back(buffer);
    }
    for (std::size_t i = 0; i < seen[0].size(); ++i) {
      CAPTURE(i);
      check_near(seen[1][i], seen[0][i]);
    }
  }

  void check_all_ways(const Tensor& x) {
    for (const Way way : kWays) check(x, way);
  }

  std::string fallbacks() const { return c10::Join("; ", fast->fallbacks()); }
  void check_planned() const {
    INFO(fallbacks());
    if (detail::element_kernels() != nullptr) CHECK(fallbacks().empty());
  }

  ModulePtr plain;
  std::shared_ptr<AcceleratedModule> fast;
  bool gives_forests = false;
  int turn = 0;
};

}  // namespace tensordict::testing
