// An accelerated module is the same module, whatever its C++ does between its ATen calls.

#include <tensordict/nn/linear.h>
#include <tensordict/nn/make_module.h>
#include <tensordict/nn/probabilistic.h>
#include <tensordict/nn/sequential.h>
#include <tensordict/nn/support/repetition.h>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/DistributionsHelper.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/transformerlayer.h>

#include <thread>

#include "nn/differences.h"

namespace tensordict::accelerate_test {
namespace {

using namespace testing;
using X = const Tensor&;
using S = Custom&;
using Shapes = std::vector<std::vector<int64_t>>;

const Shapes kWeights{{6, 6}, {6}};

Tensor dense(X x, S s) { return at::linear(x, s.w[0], s.w[1]).tanh(); }

struct Reversal : torch::autograd::Function<Reversal> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& x) {
    Tensor y = x.clone().mul_(2);
    context->save_for_backward({x, y});
    return y;
  }
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& grads) {
    const auto saved = context->get_saved_variables();
    return {grads[0] * (saved[0] - saved[1])};
  }
};

/// `function` as the step "odd", between a pure step and one that promises nothing.
ModulePtr between_steps(const Custom::Function& function, bool is_pure) {
  return std::make_shared<SequentialTensorDict>(
      std::vector<SequentialTensorDict::Step>{{"first", std::make_shared<Custom>(dense, kWeights, true, "x", "a")},
                                              {"odd", std::make_shared<Custom>(function, kWeights, is_pure, "a", "b")},
                                              {"last", std::make_shared<Custom>(dense, kWeights, false, "b", "y")}});
}

Custom& odd_step(TensorDictModule& module) { return *module.named_children()["odd"]->as<Custom>(); }

struct Habit {
  const char* name;
  Custom::Function function;
  bool may_be_pure = false;
};

void check_calls(Twins& twins, int count) {
  for (int turn = 0; turn < count; ++turn) {
    twins.check(at::randn({turn % 5 == 4 ? 2 : 4, 6}), turn % 3 == 2 ? Way::Autograd : Way::Backward);
    check_near(odd_step(*twins.fast).kept, odd_step(*twins.plain).kept);
    for (TensorDictModule* module : std::initializer_list<TensorDictModule*>{twins.plain.get(), twins.fast.get()}) {
      for (const Tensor& weight : module->parameters()) weight.data().mul_(0.95);
    }
  }
}

TEST_CASE("a module with state in C++ is planned, and called as often as eager code calls it") {
  const std::vector<Habit> habits{
      {"a counter", [](X x, S s) { return dense(x, s) / s.calls + 1.0 / s.calls; }},
      {"an annealed bound",
       [](X x, S s) {
         return (0.1 * s.calls - dense(x, s)).clamp(-1.0 / s.calls, 0.3).masked_fill(x > 1, s.calls * 0.5);
       }},
      {"a tensor of changing numbers",
       [](X x, S s) {
         return dense(x, s) * torch::full({6}, 0.1 * s.calls) + torch::tensor({1.0 * s.calls, 2.0}).sum();
       }},
      {"a changing bound that is met",
       [](X x, S s) {
         const Tensor y = dense(x, s);
         return y + (y - y.detach()).clamp(0., 1. * s.calls) + (y - y.detach()).clamp_min(s.calls % 2 * -1.);
       }},
      {"a write through a view of a buffer",
       [](X x, S s) {
         const Tensor y = dense(x, s);
         s.mean.view_as(s.w[1]).add_(y.detach().sum(0));
         return y / y.abs().max();
       }},
      {"a loss that broadcasts", [](X x, S s) { return x * at::mse_loss(dense(x, s).slice(1, 0, 1), x); }},
      {"a branch",
       [](X x, S s) { return s.calls % 3 == 0 ? dense(x, s).exp()
                             : s.calls > 12   ? dense(-x, s)
                                              : dense(x, s); }},
      {"a kept result", [](X x, S s) { return s.kept = dense(x, s); }},
      {"a state that is replaced",
       [](X x, S s) {
         const Tensor y = dense(s.kept.defined() ? x + s.kept : x, s);
         s.kept = y.mean(0).detach();
         return y + 0;
       }},
      {"a buffer that is counted up and read", [](X x, S s) { return dense(x, s) * s.mean.add_(1)[0].item<float>(); }},
      {"a buffer that is written by hand after its use",
       [](X x, S s) {
         Tensor y = dense(x, s) + s.mean;
         s.mean.data_ptr<float>()[0] += 1;
         return y;
       }},
      {"a number read from a weight", [](X x, S s) { return dense(x, s) * s.w[1].const_data_ptr<float>()[0]; }},
      {"memory that is filled by hand", [](X x, S s) {
         const Tensor filled = torch::empty({6});
         std::fill_n(filled.data_ptr<float>(), 6, 0.1F * static_cast<float>(s.calls));
         std::vector<float> numbers(6, 1);
         Tensor y = dense(x, s) * filled;
         for (int i = 0; i < 2; ++i, numbers[0] = 5) y = y + torch::from_blob(numbers.data(), {6});
         return y;
       }}};
  for (const Habit& habit : habits) {
    INFO(habit.name);
    Twins twins([&] { return between_steps(habit.function, false); });
    check_calls(twins, 20);
    CHECK(odd_step(*twins.fast).calls == 20);
    twins.check_planned();
  }
}

const std::vector<Habit>& unplannable() {
  static const std::vector<Habit> all{
      {"item", [](X x, S s) { return x.sum().item<float>() > 0 ? dense(x, s) : -dense(x, s); }, true},
      {"data_ptr", [](X x, S s) { return dense(x, s) * x.data_ptr<float>()[0]; }, true},
      {"const_data_ptr",
       [](X x, S s) {
         const Tensor y = 1 - dense(x, s);
         return y * y.const_data_ptr<float>()[1];
       },
       true},
      {"a write by hand",
       [](X x, S s) {
         const Tensor gate = x.detach().sigmoid();
         gate.accessor<float, 2>()[0][0] = 3;
         return dense(x, s) * gate;
       },
       true},
      {"a size from values", [](X x, S s) { return dense(x, s) + x.index({x > 0}).sum(); }, true},
      {"a custom function", [](X x, S s) { return Reversal::apply(1 - dense(x, s)); }, true},
      {"a custom function of a weight", [](X x, S s) { return dense(x, s) * Reversal::apply(s.w[1]); }, true},
      {"a hook",
       [](X x, S s) {
         const Tensor y = dense(x, s);
         y.register_hook([](const Tensor& grad) { return grad * 3; });
         return y * y;
       },
       true},
      {"a derivative inside",
       [](X x, S s) {
         const Tensor y = dense(x, s);
         return y + torch::autograd::grad({y.sum()}, {x}, {}, true, true)[0];
       },
       true},
      {"a derivative from given numbers",
       [](X x, S s) {
         const Tensor y = dense(x, s);
         return y + torch::autograd::grad({y}, {x}, {torch::ones_like(y)}, true, true)[0];
       },
       true},
      {"a write through data()",
       [](X x, S s) {
         const Tensor y = dense(x, s);
         y.data().mul_(0.5);
         return y.mm(s.w[0]);
       },
       true},
      {"memory that is replaced after its use",
       [](X x, S s) {
         Tensor y = x + s.w[0].sum(0);
         s.w[0].set_data(s.w[0].detach().t());
         return y;
       }},
      {"a view that is written later",
       [](X x, S s) {
         Tensor y = dense(x, s) * 2;
         const Tensor part = y.select(1, 0);
         part.mul_(y.max().item<float>());
         y.add_(x);
         return y + part.unsqueeze(1);
       },
       true},
      {"a read on another thread",
       [](X x, S s) {
         const Tensor y = dense(x, s);
         float first = 0;
         std::thread([&] { first = y.data_ptr<float>()[0]; }).join();
         return y * first;
       }},
      {"a generator that is set", [](X x, S s) {
         const Tensor noise = at::rand({6});
         at::manual_seed(s.calls);
         return dense(x, s) * noise + at::rand({6});
       }}};
  return all;
}

TEST_CASE("a step that cannot be planned runs eagerly, is named, and leaves its neighbours planned") {
  for (const Habit& habit : unplannable()) {
    for (const bool is_pure : {false, true}) {
      if (is_pure && !habit.may_be_pure) continue;
      CAPTURE(habit.name, is_pure);
      Twins twins([&] { return between_steps(habit.function, is_pure); });
      const PlanProfile profile;
      check_calls(twins, 12);
      if (!is_pure) CHECK(odd_step(*twins.fast).calls == 12);
      CHECK_THAT(twins.fallbacks(), Catch::Matchers::ContainsSubstring("step \"odd\" (Custom): runs eagerly, as "));
      if (detail::element_kernels() == nullptr) continue;
      for (const char* step : {"step \"first\"", "step \"last\""}) {
        CHECK(
            std::ranges::any_of(profile.kernels(), [&](const auto& kernel) { return kernel.where.starts_with(step); }));
      }
    }
  }
}

TEST_CASE("what a module does only in a rare call is done right in that call") {
  for (const Habit& habit : unplannable()) {
    INFO(habit.name);
    const auto rarely = [&](X x, S s) { return s.calls % 7 == 6 ? habit.function(x, s) : 1 - dense(x, s); };
    Twins twins([&] { return between_steps(rarely, false); });
    check_calls(twins, 15);
  }
}

TEST_CASE("a generator that is read between draws is where eager code would find it") {
  const std::vector<std::function<Tensor(X)>> draws{
      [](X x) { return at::rand({6}) * x; },
      [](X x) { return at::randn({3}).sum() * x; },  // leaves half of a pair
      [](X x) { return at::randn_like(x.repeat({40, 1})).mean() * x; },
      [](X x) { return at::dropout(x.repeat({40, 1}), 0.5, true).mean(0) * x; },
      [](X x) { return at::multinomial(x.detach().softmax(1), 1) * x; },
      [](X x) { return at::poisson(x.detach().abs() * 5) * x; }};
  for (std::size_t i = 0; i < draws.size(); ++i) {
    for (const bool goes_back : {false, true}) {
      CAPTURE(i, goes_back);
      const auto reads = [&](X x, S s) {
        at::Generator generator = at::detail::getDefaultCPUGenerator();
        at::Generator early = generator.clone();
        const Tensor y = draws[i](dense(x, s));
        const Tensor state = generator.get_state();
        at::Generator late = generator.clone();
        const Tensor z = draws[i](y);
        if (goes_back) generator.set_state(state);
        const auto next = [](at::Generator& from) {
          return at::normal_distribution<double>(0, 1)(from.get<at::CPUGeneratorImpl>());
        };
        return draws[i](z) + next(early) + next(late);
      };
      Twins twins([&] {
        const auto before = std::make_shared<Custom>([&](X x, S) { return draws[i](x); },
                                                     std::vector<std::vector<int64_t>>{}, true, "x", "h");
        return std::make_shared<SequentialTensorDict>(std::vector<SequentialTensorDict::Step>{
            {"first", before}, {"odd", std::make_shared<Custom>(reads, kWeights, false, "h", "y")}});
      });
      check_calls(twins, 8);
      if (!goes_back && i + 1 < draws.size()) twins.check_planned();
    }
  }
}

TEST_CASE("a pure module is called once for each size, unless it reads a weight or keeps a tensor") {
  Twins twins([] { return between_steps(dense, true); });
  for (int turn = 0; turn < 6; ++turn) twins.check(at::randn({2 + turn % 2, 6}), Way::Backward);
  CHECK(odd_step(*twins.fast).calls == 2);

  Twins reading([] { return between_steps([](X x, S s) { return dense(x, s) * s.w[1][0].item<float>(); }, true); });
  check_calls(reading, 4);
  const auto caching = [](X x, S s) {
    if (!s.kept.defined()) s.kept = at::arange(6).mul(0.5);
    return dense(x, s) * s.kept;
  };
  Twins cached([&] { return between_steps(caching, true); });
  check_calls(cached, 4);
  cached.check_planned();
}

TEST_CASE("the first call gives the bits of any later one, so that a run can resume") {
  std::vector<Habit> habits = unplannable();
  std::erase_if(habits, [](const Habit& habit) { return !habit.may_be_pure; });
  habits.push_back({"planned", [](X x, S s) { return at::dropout(dense(x, s), 0.5, true); }});
  const Tensor x = at::randn({40, 6});
  for (const Habit& habit : habits) {
    INFO(habit.name);
    const auto fast = accelerate(between_steps(habit.function, false));
    Tensor first;
    for (int turn = 0; turn < 8; ++turn) {
      at::manual_seed(0);
      fast->zero_grad();
      std::vector<Tensor> all{fast->backward(TensorDict({{"x", x}}, {40}), "y").get("y").flatten()};
      for (const Tensor& weight : fast->parameters()) all.push_back(weight.grad().flatten());
      if (turn == 0) first = at::cat(all);
      CHECK(at::cat(all).equal(first));
    }
  }
}

TEST_CASE("LibTorch's own layers are planned, and their buffers follow") {
  Twins twins([] {
    torch::nn::TransformerEncoderLayer layer(
        torch::nn::TransformerEncoderLayerOptions(6, 2).dim_feedforward(8).dropout(0));
    const auto attending = std::make_shared<Custom>([layer](X x, S) mutable { return layer(x); });
    attending->register_module("layer", layer);
    return std::make_shared<SequentialTensorDict>(make_module(torch::nn::BatchNorm1d(3), {"x"}, {"x2"}),
                                                  make_module(std::make_shared<Linear>(6, 6), {"x2"}, {"x"}),
                                                  attending);
  });
  for (int turn = 0; turn < 2; ++turn) twins.check_all_ways(at::randn({5, 3, 6}));
  twins.check_planned();
}

TEST_CASE("only the weights that the loss reaches get a gradient, and a scale multiplies it") {
  const auto make = [] {
    return std::make_shared<SequentialTensorDict>(std::make_shared<Custom>(dense, kWeights, true),
                                                  std::make_shared<Custom>(dense, kWeights, false, "x", "other"));
  };
  Twins twins(make);
  twins.check_all_ways(at::randn({4, 6}));
  CHECK(!twins.fast->parameters().back().grad().defined());

  const TensorDict td({{"x", at::randn({4, 6})}}, {4});
  (twins.plain->forward(td.copy()).get("other").mean() * 0.25).backward();
  twins.fast->backward(td.copy(), "other", 0.25);
  check_near(twins.fast->parameters().back().grad(), twins.plain->parameters().back().grad());
  for (const Tensor& weight : twins.fast->parameters()) weight.requires_grad_(false);
  CHECK_ERROR(Error, "depends on nothing that requires a gradient", twins.fast->backward(td.copy(), "y"));
}

TEST_CASE("the outputs' autograd node has second derivatives, hooks on weights, and autograd's checks") {
  const auto function = [](X x, S s) { return at::dropout(dense(x, s), 0.5, true).square(); };
  Twins twins([&] { return std::make_shared<Custom>(function, kWeights); });
  const Tensor x = at::randn({4, 6}).requires_grad_();
  std::array<Tensor, 2> found;
  for (const int side : {0, 1}) {
    TensorDictModule& module = side == 0 ? *twins.plain : *twins.fast;
    at::manual_seed(0);
    const Tensor y = module.forward(TensorDict({{"x", x}}, {4})).get("y");
    const Tensor slope = torch::autograd::grad({y.sum()}, {x}, {}, true, true)[0];
    found[side] = torch::autograd::grad({slope.square().sum() + y.sum()}, {module.parameters()[0]})[0];
    module.parameters()[1].register_hook([](const Tensor& grad) { return grad * 5; });
  }
  check_near(found[1], found[0]);
  twins.check_all_ways(x);

  const Tensor y = twins.fast->forward(TensorDict({{"x", x}}, {4})).get("y");
  y.sum().backward({}, /*retain_graph=*/true);
  y.sum().backward();
  CHECK_THROWS_WITH(y.sum().backward(), Catch::Matchers::ContainsSubstring("retain_graph"));
  const Tensor stale = twins.fast->forward(TensorDict({{"x", x}}, {4})).get("y");
  twins.fast->parameters()[0].detach().add_(1);
  CHECK_THROWS_WITH(stale.sum().backward(), Catch::Matchers::ContainsSubstring("inplace"));
}

TEST_CASE("heads have backward passes of their own, also after a weight has been frozen") {
  Twins twins([] {
    return std::make_shared<SequentialTensorDict>(std::make_shared<Custom>(dense, kWeights, true, "x", "p"),
                                                  std::make_shared<Custom>(dense, kWeights, true, "x", "h"),
                                                  std::make_shared<Custom>(dense, kWeights, false, "h", "y"));
  });
  const Tensor x = at::randn({4, 6}).requires_grad_();
  for (TensorDictModule* module : std::initializer_list<TensorDictModule*>{twins.plain.get(), twins.fast.get()}) {
    const TensorDict td = module->forward(TensorDict({{"x", x}}, {4}));
    td.get("p").sum().backward();
    module->parameters()[0].detach().add_(1);
    module->parameters()[4].requires_grad_(false);
    td.get("y").sum().backward();
  }
  twins.check_all_ways(x);

  const TensorDict td = twins.fast->forward(TensorDict({{"x", x}}, {4}));
  td.get("h").retain_grad();
  CHECK_THROWS_WITH(td.get("y").sum().backward(), Catch::Matchers::ContainsSubstring("end the accelerated module at"));
}

TEST_CASE("a pure module's own tensor stays its own after it has been given as an input, or tied") {
  const auto module = std::make_shared<Custom>([](X x, S s) { return x + s.variance; }, Shapes{}, true);
  const auto fast = accelerate(module);
  fast->forward(TensorDict({{"x", module->variance}}, {6}));
  CHECK(fast->forward(TensorDict({{"x", at::full({6}, 5.)}}, {6})).get("y").eq(6).all().item<bool>());

  const auto layer = std::make_shared<Linear>(6, 6);
  const auto tied = accelerate(make_module(layer, {"x"}, {"y"}));
  const TensorDict td({{"x", at::ones({2, 6})}}, {2});
  tied->forward(td);
  layer->weight = at::randn({6, 6});
  check_near(tied->forward(td).get("y"), layer->forward(td.get("x")));
}

TEST_CASE("an input that is changed in place, handed on or given twice behaves as in eager code") {
  Twins twins([] { return std::make_shared<Custom>([](X x, S s) { return dense(x.relu_(), s); }, kWeights); });
  twins.check_all_ways(at::randn({4, 6}));
  const Tensor x = at::ones({4, 6});
  const auto view = accelerate(make_module([](X a) { return a.select(1, 2); }, {"x"}, {"y"}));
  CHECK(view->forward(TensorDict({{"x", x}}, {4})).get("y").is_alias_of(x));
  const auto adding = accelerate(make_module([](X a, X b) { return a.add_(1) * b; }, {"a", "b"}, {"y"}));
  CHECK(adding->forward(TensorDict({{"a", x.clone()}, {"b", x.clone()}}, {4})).get("y").eq(2).all().item<bool>());
  CHECK(adding->forward(TensorDict({{"a", x}, {"b", x}}, {4})).get("y").eq(4).all().item<bool>());
}

TEST_CASE("a repetition follows its inputs, and works out once what follows from the weights") {
  const auto function = [](X x, S s) {
    const Tensor scale = s.w[1].exp(), y = dense(x, s) * scale;
    return y + scale.mul_(2);  // which the first use must not see
  };
  const auto module = std::make_shared<Custom>(function, kWeights, true);
  const auto fast = accelerate(module);
  const at::NoGradGuard no_grad;
  const TensorDict td({{"x", at::randn({4, 6})}}, {4});
  detail::Repetition repetition;
  const at::Tensor y = repetition.forward(*fast, td).get("y");
  if (detail::element_kernels() == nullptr) SKIP("built without Highway");
  {
    const PlanProfile profile;
    for (int turn = 0; turn < 3; ++turn) {
      td.get("x").normal_();
      REQUIRE(repetition.again());
      check_near(y, module->forward(td.copy()).get("y"));
    }
    CHECK(std::ranges::none_of(profile.kernels(), [](const auto& kernel) { return kernel.name.starts_with("pack"); }));
  }
  // Weights that have changed go into the same outputs, and those that have moved into new ones.
  for (const bool moves : {false, true}) {
    for (const Tensor& weight : module->parameters())
      moves ? weight.set_data(weight * 0.5) : void(weight.data().add_(0.1));
    const at::Tensor now = repetition.forward(*fast, td).get("y");
    check_near(now, module->forward(td.copy()).get("y"));
    CHECK(now.is_same(y) != moves);
  }
  repetition.forward(*accelerate(std::make_shared<Custom>(dense, kWeights)), td);
  CHECK_FALSE(repetition.again());
}

TEST_CASE("errors name the step as in eager code, and the module works after them") {
  const auto sampler = std::make_shared<ProbabilisticModule>(Keys{"y"}, Keys{"action"}, ProbabilisticOptions{});
  const auto fast =
      accelerate(std::make_shared<SequentialTensorDict>(std::make_shared<Custom>(dense, kWeights, true), sampler));
  const auto run = [&](const Tensor& x) { return fast->forward(TensorDict({{"x", x}}, {x.size(0)})); };
  for (int turn = 0; turn < 2; ++turn) {
    CHECK_ERROR(Error, "must be finite or -inf, but is", run(at::full({3, 6}, NAN)));
    CHECK_ERROR(Error, "step \"0\" (Custom)", run(at::ones({3, 5})));
    CHECK(run(at::ones({3, 6})).get("action").size(0) == 3);
  }
  sampler->set_interaction(Interaction::Mode);
  const TensorDict td = run(at::randn({3, 6}));
  CHECK(td.get("action").equal(td.get("y").argmax(1)));

  const auto failing =
      accelerate(between_steps([](X x, S s) { return s.calls == 3 ? throw Error("no") : dense(x, s); }, false));
  TensorDict left({{"x", at::ones({2, 6})}}, {2});
  const Tensor wanted = failing->forward(left.copy()).get("a");
  failing->forward(left.copy());
  CHECK_ERROR(Error, "step \"odd\" (Custom): no", failing->forward(left));
  CHECK(left.get("a").equal(wanted));
  CHECK_ERROR(TypeError, "null", accelerate(nullptr));
}

TEST_CASE("an accelerated module has its original's names, mode and copies") {
  const auto original =
      std::make_shared<SequentialTensorDict>(make_module(std::make_shared<Linear>(6, 2), {"x"}, {"y"}));
  const auto fast = accelerate(original);
  CHECK(fast->named_parameters().keys() == original->named_parameters().keys());
  CHECK(accelerate(fast) == fast);
  fast->eval();
  CHECK(!original->is_training());
  const ModulePtr copy = fast->deep_copy();
  const TensorDict td({{"x", at::randn({3, 6})}}, {3});
  const Tensor before = fast->forward(td.copy()).get("y");
  original->parameters()[1].data_ptr<float>()[0] += 1;
  CHECK(copy->forward(td.copy()).get("y").equal(before));
  check_near(fast->forward(td.copy()).get("y"), original->forward(td.copy()).get("y"));
  fast->to(at::kDouble);
  check_near(fast->forward(td.to(at::kDouble)).get("y"), original->forward(td.to(at::kDouble)).get("y"));
  CHECK(fast->forward(TensorDict({{"x", at::zeros({0, 6}, at::kDouble)}}, {0})).get("y").size(0) == 0);
}

}  // namespace
}  // namespace tensordict::accelerate_test
