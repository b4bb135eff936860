// Planned operations against eager ones: each alone, and in seeded random modules.

#include <tensordict/nn/simd/targets.h>

#include <ATen/Parallel.h>

#include <random>

#include "nn/operations.h"

namespace tensordict::planned_operations_test {
namespace {

using namespace testing;

void on_each_target(const std::function<void()>& work) {
  if (detail::element_kernels() == nullptr) return work();
  detail::for_each_simd_target([&](const char* target) {
    INFO(target);
    work();
  });
}

TEST_CASE("each operation gives eager values and gradients, with the kernels of each instruction set") {
  on_each_target([] {
    for (const Operation& operation : operations()) {
      INFO(operation.name);
      Twins twins([&] { return std::make_shared<Custom>(operation.function, kShapes); });
      for (const int64_t rows : {1, 37}) twins.check(at::randn({rows, 6}).requires_grad_(), Way::Backward);
      twins.check(at::randn({6, 20}).t().requires_grad_(), Way::Autograd);
      if (operation.has_kernels) twins.check_planned();
      CHECK(twins.fallbacks().find("eagerly") == std::string::npos);
    }
  });
}

TEST_CASE("each operation treats NaN and infinity as eager code does") {
  for (const Operation& operation : operations()) {
    for (const float special : {NAN, INFINITY, -INFINITY}) {
      CAPTURE(operation.name, special);
      at::manual_seed(0);
      const Tensor x = at::randn({5, 6});
      x[1][2] = special;
      std::array<Tensor, 2> y;
      for (const int side : {0, 1}) {
        at::manual_seed(0);
        const ModulePtr module = std::make_shared<Custom>(operation.function, kShapes);
        y[side] = (side == 0 ? module : accelerate(module))->forward(TensorDict({{"x", x}}, {5})).get("y").detach();
      }
      // ATen's own paths disagree on whether an infinity that meets another gives NaN.
      check_near(y[1].nan_to_num(NAN, NAN, NAN), y[0].nan_to_num(NAN, NAN, NAN));
    }
  }
}

TEST_CASE("hard gates have eager code's gradients at their corners") {
  Twins twins([] {
    return std::make_shared<Custom>([](X x, S s) { return at::hardswish(x) * s.w[1] + at::hardsigmoid(x); }, kShapes);
  });
  twins.check(at::arange(-6., 6.).view({2, 6}).requires_grad_(), Way::Backward);
  twins.check_planned();
}

TEST_CASE("random modules give eager values and gradients as sizes, modes, weights and flags change") {
  for (std::uint64_t seed = 0; seed < 40; ++seed) {
    std::mt19937_64 random(seed);
    struct Pick {
      const Operation* operation;
      std::size_t from;
      std::size_t skip;
    };
    std::vector<Pick> picks;
    std::string names;
    for (std::size_t i = 0; i < 5; ++i) {
      picks.push_back({&operations()[random() % operations().size()], random() % (i + 1), random() % (i + 1)});
      names += picks.back().operation->name + std::string(", ");
    }
    CAPTURE(seed, names);
    const auto function = [=](X x, S s) {
      std::vector<Tensor> values{x};
      for (const auto& [operation, from, skip] : picks) {
        values.push_back(operation->function(values[from].contiguous(), s) / 4 + values[skip] / 2 + values.back() / 2);
      }
      return values.back() * s.w[1];
    };
    Twins twins([&] { return std::make_shared<Custom>(function, kShapes, seed % 2 == 0); }, seed);
    const int64_t many = seed % 4 == 1 ? 1500 : 50;
    for (int turn = 0; turn < 8; ++turn) {
      const std::uint64_t choice = random();
      for (TensorDictModule* module : std::initializer_list<TensorDictModule*>{twins.plain.get(), twins.fast.get()}) {
        module->train(choice % 4 != 0);
        module->parameters()[0].requires_grad_(choice % 3 != 0);
        module->parameters()[2].data().mul_(-0.9);
      }
      twins.check(at::randn({choice % 5 < 2 ? 3 : many, 6}).requires_grad_(choice % 7 < 3),
                  kWays[random() % kWays.size()]);
    }
    CHECK(twins.fallbacks().find("eagerly") == std::string::npos);
  }
}

void check_layers() {
  for (const Layer& layer : layers()) {
    INFO(layer.name);
    Twins twins([&] { return std::make_shared<Custom>(layer.function, layer.weights); });
    for (const Way way : {Way::Backward, Way::Autograd, Way::NoGrad})
      twins.check(at::randn(layer.input).requires_grad_(), way);
    if (layer.has_kernels) twins.check_planned();
  }
}

TEST_CASE("layers give eager values and gradients, with the kernels of each instruction set") {
  on_each_target(check_layers);
}

TEST_CASE("threads share large steps and change no result") {
  const int threads = at::get_num_threads();
  const auto function = [](X x, S s) {
    const Tensor pictures = at::conv2d(x, s.w[0], {}, 1, at::IntArrayRef{1}).tanh();
    return at::layer_norm(at::linear(pictures.flatten(1), s.w[1]), {96}, s.w[2]).square();
  };
  Twins twins([&] {
    return std::make_shared<Custom>(function, std::vector<std::vector<int64_t>>{{8, 8, 3, 3}, {96, 512}, {96}});
  });
  for (const int count : {3, threads}) {
    at::set_num_threads(count);
    twins.check_all_ways(at::randn({250, 8, 8, 8}).requires_grad_());
  }
}

}  // namespace
}  // namespace tensordict::planned_operations_test
