// The oracle is the module itself, run by ATen.

#include <tensordict/core/tree.h>
#include <tensordict/nn/accelerate.h>
#include <tensordict/nn/compile.h>
#include <tensordict/nn/linear.h>
#include <tensordict/nn/make_module.h>
#include <tensordict/nn/probabilistic.h>
#include <tensordict/nn/sequential.h>
#include <tensordict/nn/simd/dense.h>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/TensorOperators.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/dropout.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/upsampling.h>

#include <thread>

#include "support/allocations.h"
#include "support/errors.h"

namespace tensordict::compile_test {
namespace {

using at::Tensor;
using Function = std::function<Tensor(const Tensor&)>;

ModulePtr wrap(const Function& function) { return make_module(function, {"x"}, {"y"}); }

TensorDict rows(at::IntArrayRef batch, at::IntArrayRef features = {6}) {
  at::DimVector shape(batch);
  shape.append(features.begin(), features.end());
  return TensorDict({{"x", at::randn(shape)}}, batch);
}

bool agrees(TensorDictModule& compiled, TensorDictModule& original, const TensorDict& td) {
  const TensorDict found = compiled.forward(td.clone());
  const TensorDict wanted = original.forward(td.clone());
  return std::ranges::all_of(original.out_keys(), [&](const Key& key) {
    const Tensor a = found.get(key), b = wanted.get(key);
    return a.sizes() == b.sizes() && a.dtype() == b.dtype() && a.allclose(b, 1e-4, 1e-5, /*equal_nan=*/true);
  });
}

std::shared_ptr<SequentialTensorDict> make_policy() {
  return std::make_shared<SequentialTensorDict>(
      make_module(std::make_shared<Linear>(6, 33), {"x"}, {"hidden"}),
      make_module([](const Tensor& x) { return x.tanh(); }, {"hidden"}, {"hidden"}),
      make_module(torch::nn::Dropout(0.5), {"hidden"}, {"hidden"}),
      make_module(torch::nn::Linear(33, 3), {"hidden"}, {"logits"}),
      std::make_shared<ProbabilisticModule>(Keys{"logits"}, Keys{"action", "log_prob"}, ProbabilisticOptions{}));
}

/// `function` as the second step, which is named "odd".
std::shared_ptr<SequentialTensorDict> with_odd_step(const Function& function) {
  return std::make_shared<SequentialTensorDict>(std::vector<SequentialTensorDict::Step>{
      {"first", make_module(std::make_shared<Linear>(6, 6), {"x"}, {"x"})},
      {"odd", wrap(function)},
      {"last", make_module([](const Tensor& y) { return y.relu(); }, {"y"}, {"y"})}});
}

struct Case {
  const char* name;
  Function function;
};

void check_cases(const std::vector<Case>& cases, bool has_kernels) {
  for (const auto& [name, function] : cases) {
    INFO(name);
    const ModulePtr module = wrap(function);
    const auto compiled = compile(*module, rows({1}));
    if (detail::dense_kernels() != nullptr) {
      INFO(c10::Join("; ", compiled->fallbacks()));
      CHECK(compiled->fallbacks().empty() == has_kernels);
    }
    for (const int64_t count : {1, 4, 37}) CHECK(agrees(*compiled, *module, rows({count})));
  }
}

}  // namespace

TEST_CASE("operations with a kernel give ATen's results at any batch size") {
  at::manual_seed(0);
  const Tensor w = at::randn({6, 19}), b = at::randn({19}), v = at::randn({6}), table = at::randn({6, 5});
  check_cases(
      {{"identity", [](const Tensor& x) { return x; }},
       {"broadcasting", [=](const Tensor& x) { return (x - v) / (v.abs() + 1) * x.select(1, 0).unsqueeze(1); }},
       {"numbers first", [](const Tensor& x) { return 2 - x + 1 / (x.square() + 1); }},
       {"strided", [](const Tensor& x) { return x.slice(1, 0, 6, 2).exp() + x.slice(1, 1, 6, 2); }},
       {"activations", [](const Tensor& x) { return at::gelu(x, "tanh") + at::elu(x, 0.5) + at::leaky_relu(-x, 0.2); }},
       {"roots", [](const Tensor& x) { return x.abs().rsqrt() + x.sqrt() + x.log().reciprocal() + x.pow(2); }},
       {"bounds", [=](const Tensor& x) { return at::maximum(x.clamp(-1, 1), v).clamp_max(0.5); }},
       {"product", [=](const Tensor& x) { return at::addmm(b, x, w).relu(); }},
       {"product read twice",
        [=](const Tensor& x) {
          const Tensor y = x.matmul(w);
          return y.sigmoid() * y;
        }},
       {"product of a view", [=](const Tensor& x) { return x.view({-1, 2, 3}).mT().matmul(w.slice(0, 0, 2)); }},
       {"product of inputs", [](const Tensor& x) { return x.matmul(x.t().matmul(x)) / x.size(0); }},
       {"joins", [](const Tensor& x) { return at::stack({at::cat({x, x.gt(0)}, 1), at::cat({x, x}, -1)}, 1); }},
       {"reshapes", [](const Tensor& x) { return x.view({x.size(0), 2, 3}).transpose(1, 2).flatten(1); }},
       {"masks",
        [=](const Tensor& x) { return at::where((x > 0) & ~(x >= v), x, -1).masked_fill((x < -1) | (x == 0), 7); }},
       {"casts", [](const Tensor& x) { return (x * 3).to(at::kLong).ne(1).to(at::kFloat); }},
       {"norms", [=](const Tensor& x) { return at::layer_norm(x, {6}, v, v) + at::rms_norm(x, {6}); }},
       {"rows", [](const Tensor& x) { return x.softmax(1).sum(-1) + x.log_softmax(-1).mean(1) + x.amax(1); }},
       {"look-ups",
        [=](const Tensor& x) { return at::embedding(table, x.argmax(1)) + x.gather(1, x.argmax(1, true)); }},
       {"made tensors", [](const Tensor& x) { return x + at::arange(x.size(0)).unsqueeze(1) + at::tensor({1.5F}); }},
       {"in place", [](const Tensor& x) { return x.clone().mul_(2).add_(x).relu_(); }},
       {"across the batch", [](const Tensor& x) { return x - x.mean(0); }},
       {"a list of numbers",
        [](const Tensor& x) { return x.slice(1, 0, 2) * torch::tensor({1., 2.}) + x.data().sum(); }},
       {"padding", [](const Tensor& x) { return at::pad(x, {1, 2}); }},
       {"writes through views",
        [](const Tensor& x) {
          Tensor y = x.new_empty({x.size(0), 7});
          const Tensor early = y.narrow(1, 1, 3);
          y.narrow(1, 0, 6).copy_(x);
          y.select(1, 6).fill_(2);
          y.t()[2].mul_(x.select(1, 0));
          at::add_out(y, y.clone(), x.narrow(1, 0, 1));
          return at::cat({y, early}, 1);
        }}},
      /*has_kernels=*/true);
}

TEST_CASE("other operations run through ATen, and are listed") {
  at::manual_seed(0);
  check_cases({{"unknown", [](const Tensor& x) { return x.cumsum(1).atan(); }},
               {"two results",
                [](const Tensor& x) {
                  const auto [top, at] = x.topk(2);
                  return top * at;
                }},
               {"doubles", [](const Tensor& x) { return x.to(at::kDouble).exp(); }},
               {"indexing", [](const Tensor& x) { return x.index({at::arange(x.size(0)), x.argmax(1)}); }}},
              /*has_kernels=*/false);
  const auto compiled = compile(*with_odd_step([](const Tensor& x) { return x.atan(); }), rows({1}));
  CHECK(std::ranges::count_if(compiled->fallbacks(), [](const std::string& name) {
          return name.starts_with("step \"odd\"") && name.ends_with("atan");
        }) == 1);
}

TEST_CASE("a module in training mode is compiled as it evaluates, and keeps its mode and the random state") {
  const auto policy = make_policy();
  const ModulePtr norm = make_module(torch::nn::BatchNorm1d(6), {"x"}, {"x"});
  norm->forward(rows({9}));
  SequentialTensorDict model(norm, policy);
  const TensorDict example = rows({1});
  at::manual_seed(1);
  const auto compiled = compile(model, example);
  const Tensor drawn = at::rand({3});
  at::manual_seed(1);
  CHECK(drawn.equal(at::rand({3})));
  CHECK(policy->is_training());
  model.eval();
  CHECK(agrees(*compiled, model, rows({20})));
  CHECK(!compiled->forward(rows({2})).get("logits").requires_grad());
}

TEST_CASE("run works on the spans, apart from forward, and allocates nothing") {
  at::manual_seed(0);
  const auto policy = make_policy();
  policy->eval();
  const auto compiled = compile(*policy, rows({2}));
  const std::span<float> x = compiled->input<float>("x");
  const std::span<const int64_t> action = compiled->output<int64_t>("action");
  const std::span<const float> log_prob = compiled->output<float>("log_prob");
  for (int turn = 0; turn < 5; ++turn) {
    const TensorDict td = policy->forward(rows({2}));
    std::copy_n(td.get("x").data_ptr<float>(), x.size(), x.begin());
    compiled->forward(rows({turn + 1}));
    const int64_t before = testing::allocations().calls;
    compiled->run();
    compiled->run();
    const int64_t allocated = testing::allocations().calls - before;
    if (detail::dense_kernels() != nullptr) CHECK(allocated == 0);
    CHECK(action[1] == td.get("action")[1].item<int64_t>());
    CHECK(std::abs(log_prob[0] - td.get("log_prob")[0].item<float>()) < 1e-5);
  }
  CHECK_ERROR(KeyError, "did you mean \"action\"", compiled->output<int64_t>("actoin"));
  CHECK_ERROR(TypeError, "\"x\" holds float32, not float64", compiled->input<double>("x"));

  x[0] = NAN;
  CHECK_ERROR(Error, "a logit is NaN", compiled->run());
}

TEST_CASE("forward takes any batch, and refuses other shapes and dtypes by key") {
  at::manual_seed(0);
  const auto policy = make_policy();
  policy->eval();
  for (const TensorDict& example : {rows({3}), rows({})}) {
    const auto compiled = compile(*policy, example);
    for (const TensorDict& td : {rows({}), rows({0}), rows({2, 3}), rows({4, 2}).transpose(0, 1), rows({3000})}) {
      CHECK(agrees(*compiled, *policy, td));
    }
    CHECK(agrees(*compiled, *policy, TensorDict({{"x", at::randn({6, 4}).t()}}, {4})));
    CHECK_ERROR(ShapeError, "\"x\" has shape [2, 5], but was compiled for [batch, 6]",
                compiled->forward(rows({2}, {5})));
    CHECK_ERROR(TypeError, "\"x\" is float64", compiled->forward(rows({2}).to(at::kDouble)));
  }
  const ModulePtr centred = wrap([](const Tensor& x) { return x - x.mean(0); });
  CHECK_ERROR(ShapeError, "1 batch dimensions", compile(*centred, rows({3}))->forward(rows({2, 3})));
  CHECK(agrees(*compile(*centred, rows({3, 1})), *centred, rows({4, 7})));

  const ModulePtr single = wrap([](const Tensor& x) { return x.view({1, 2, 3}).sum(-1); });
  const auto fixed = compile(*single, rows({1}));
  CHECK(agrees(*fixed, *single, rows({1})));
  CHECK_ERROR(ShapeError, "compiled for [1, 6]", fixed->forward(rows({2})));
  CHECK_ERROR(ShapeError, "no rows", compile(*policy, rows({0})));
}

TEST_CASE("a sequence's length varies only where the recording holds for every length") {
  const ModulePtr mean = wrap([](const Tensor& x) { return x.sum(1) / x.size(1) + x.select(1, x.size(1) - 1); });
  CHECK(agrees(*compile(*mean, rows({1}, {4, 3})), *mean, rows({2}, {9, 3})));
  const ModulePtr middle = wrap([](const Tensor& x) { return x.select(1, x.size(1) / 4); });
  const auto compiled = compile(*middle, rows({1}, {7, 3}));
  CHECK(agrees(*compiled, *middle, rows({2}, {7, 3})));
  CHECK_ERROR(ShapeError, "compiled for [batch, 7, 3]", compiled->forward(rows({2}, {9, 3})));
}

TEST_CASE("a length varies also where it is in a nested batch size, as that of gathered paths is") {
  const auto paths = [](int64_t count, int64_t length) {
    const TensorDict path({{"x", at::randn({count, length, 3})}, {"weight", at::rand({count, length})}},
                          {count, length});
    return TensorDict({{"path", path}}, {count});
  };
  const auto weigh = [](const Tensor& x, const Tensor& weight) { return (x * weight.unsqueeze(2)).sum(1); };
  const ModulePtr module = make_module(weigh, Keys{Key{"path", "x"}, Key{"path", "weight"}}, {"y"});
  const auto compiled = compile(*module, paths(3, 4));
  for (const int64_t length : {1, 4, 9}) CHECK(agrees(*compiled, *module, paths(2, length)));
}

TEST_CASE("refresh takes the weights anew, with all that follows from them, and a copy keeps its own") {
  at::manual_seed(0);
  const Tensor w = at::randn({4, 6}), spread = at::rand({6}), gain = at::ones({});
  const ModulePtr module = wrap([=](const Tensor& x) {
    return (x / (spread + 1).sqrt()).matmul((2 * w).t()) * gain.item<float>() + w.select(1, 0);
  });
  const auto compiled = compile(*module, rows({1}));
  const TensorDict td = rows({5});
  const Tensor before = compiled->forward(td.clone()).get("y");
  w.data_ptr<float>()[0] += 1;
  spread.add_(1);
  const ModulePtr copy = compiled->deep_copy();
  CHECK(compiled->forward(td.clone()).get("y").equal(before));
  compiled->refresh();
  CHECK(agrees(*compiled, *module, td));
  CHECK(agrees(*compiled, *module, rows({8})));
  CHECK(copy->forward(td.clone()).get("y").equal(before));

  gain.fill_(2);
  CHECK_ERROR(Error, "compile again", compiled->refresh());
  CHECK_ERROR(Error, "the last refresh failed", compiled->run());
  gain.fill_(1);
  compiled->refresh();
  CHECK(agrees(*compiled, *module, td));
  w.set_data(w.to(at::kDouble));
  CHECK_ERROR(TypeError, "compile again", compiled->refresh());
}

TEST_CASE("a compiled module outlives its original, and is a step like any other") {
  auto policy = make_policy();
  policy->eval();
  const TensorDict td = rows({4});
  const Tensor wanted = policy->forward(td.clone()).get("logits");
  SequentialTensorDict outer(compile(*policy, td), make_module([](const Tensor& x) { return -x; }, {"logits"}, {"y"}));
  policy.reset();
  CHECK(compile(outer, rows({1}))->forward(td.clone()).get("y").allclose(-wanted, 1e-4, 1e-5));
}

TEST_CASE("random draws stay random, and follow their generator") {
  for (const bool own : {false, true}) {
    at::Generator generator = own ? at::detail::createCPUGenerator() : at::detail::getDefaultCPUGenerator();
    ProbabilisticModule sampler({"x"}, {"action"}, {.interaction = Interaction::Sample, .generator = generator});
    const TensorDict td = rows({50});
    generator.set_current_seed(3);
    const Tensor first = sampler.forward(td.clone()).get("action"), second = sampler.forward(td.clone()).get("action");
    generator.set_current_seed(3);
    const auto compiled = compile(sampler, td);
    CHECK(compiled->forward(td.clone()).get("action").equal(first));
    CHECK(compiled->forward(td.clone()).get("action").equal(second));
  }
}

TEST_CASE("what a recording cannot capture is refused, with its module") {
  int calls = 0;
  const Tensor counter = at::zeros({});
  const std::vector<Case> cases{
      {"a branch on a value", [](const Tensor& x) { return x.sum().item<float>() > 100 ? -x : x; }},
      {"a comparison", [](const Tensor& x) { return x.equal(x.abs()) ? -x : x; }},
      {"a pointer", [](const Tensor& x) { return x.data_ptr<float>()[0] > 100 ? -x : x; }},
      {"an accessor", [](const Tensor& x) { return x * x.accessor<float, 2>()[0][1]; }},
      {"a size from values", [](const Tensor& x) { return x * x.index({x > 100}).size(0); }},
      {"a loop over rows", [](const Tensor& x) { return at::stack(x.unbind(0)); }},
      {"a branch on the size", [](const Tensor& x) { return x.size(0) > 500 ? -x : x; }},
      {"a fraction of the size", [](const Tensor& x) { return x * (1.0 / static_cast<double>(x.size(0))); }},
      {"state in the code", [&](const Tensor& x) { return x + ++calls; }},
      {"state in a filled tensor", [&](const Tensor& x) { return x + at::tensor({++calls, 0}).sum(); }},
      {"state in a tensor", [&](const Tensor& x) { return x + counter.add_(1); }}};
  for (const auto& [name, function] : cases) {
    INFO(name);
    CHECK_ERROR(Error, "step \"odd\"", compile(*with_odd_step(function), rows({1})));
  }
  CHECK(counter.item<float>() == 0);
  CHECK_ERROR(KeyError, "input \"x\" is missing", compile(*make_policy(), TensorDict({}, {1})));
}

TEST_CASE("a branch at a size that was not tried, or on a number read from a weight, is refused when it is met") {
  const ModulePtr branching = wrap([](const Tensor& x) { return x.size(0) > 5000 || x.size(0) == 77 ? -x : x + 0; });
  const auto compiled = compile(*branching, rows({1}));
  CHECK(agrees(*compiled, *branching, rows({5000})));
  for (const int64_t count : {6000, 77}) CHECK_ERROR(Error, "it branches on a size", compiled->forward(rows({count})));

  const Tensor gain = at::ones({1});
  const auto reading = compile(*wrap([=](const Tensor& x) { return x * gain.const_data_ptr<float>()[0]; }), rows({1}));
  reading->refresh();
  gain.fill_(2);
  CHECK_ERROR(Error, "a number that it read from a weight", reading->refresh());
}

TEST_CASE("a module on the stack is asked about other sizes for as long as it lives") {
  struct Negation : TensorDictModule {
    Negation() : TensorDictModule({"x"}, {"y"}) {}
    void compute(TensorDict& td) override { td.set("y", -td.get("x")); }
  };
  std::optional<Negation> module(std::in_place);
  const auto compiled = compile(*module, rows({1}));
  CHECK(agrees(*compiled, *module, rows({9})));
  module.reset();
  CHECK(compiled->forward(rows({9})).get("y").size(0) == 9);
  CHECK_ERROR(Error, "hold it in a shared_ptr", compiled->forward(rows({10})));
}

TEST_CASE("a module that gathers from a tree by its input is refused for reading memory") {
  const Tree tree(TensorDict({{"value", at::ones({2})}}, {}), 4);
  const ModulePtr module = wrap([&](const Tensor& id) { return tree.gather(id).get("value"); });
  const TensorDict ids({{"x", at::full({3}, tree.root().id(), at::kLong)}}, {3});
  CHECK_ERROR(Error, "cannot be recorded", compile(*module, ids));
  CHECK(agrees(*accelerate(module), *module, ids));
}

TEST_CASE("LibTorch's attention and upsampling by a factor compile") {
  at::manual_seed(0);
  torch::nn::MultiheadAttention attention(4, 2);
  torch::nn::Upsample larger(torch::nn::UpsampleOptions().scale_factor(std::vector{2.0}));
  const auto holder = wrap([=](const Tensor& x) mutable {
    const Tensor sequence = x.transpose(0, 1);
    const Tensor own = std::get<0>(attention(sequence, sequence, sequence));
    return larger(std::get<0>(attention(own, sequence, sequence + 1)).transpose(0, 1));
  });
  holder->register_module("attention", attention);
  const auto compiled = compile(*holder, rows({2}, {3, 4}));
  for (const int64_t count : {1, 6}) CHECK(agrees(*compiled, *holder, rows({count}, {3, 4})));
}

TEST_CASE("an index outside its table is an error, not a read") {
  const Tensor table = at::randn({3, 2});
  const auto compiled = compile(*wrap([=](const Tensor& x) { return at::embedding(table, x); }),
                                TensorDict({{"x", at::zeros({1}, at::kLong)}}, {1}));
  compiled->input<int64_t>("x")[0] = 3;
  CHECK_ERROR(IndexError, "index 3 is outside 0 to 2", compiled->run());
}

TEST_CASE("two compiled copies run on two threads at once") {
  const auto policy = make_policy();
  policy->eval();
  const auto first = compile(*policy, rows({1}));
  const std::array copies{first, std::static_pointer_cast<CompiledModule>(first->deep_copy())};
  const std::array inputs{policy->forward(rows({200})).detach(), policy->forward(rows({200})).detach()};
  std::array<Tensor, 2> looped{at::empty({200, 3}), at::empty({200, 3})}, batched;
  const auto work = [&](std::size_t k) {
    for (int64_t row = 0; row < 200; ++row) {
      std::copy_n(inputs[k].get("x").data_ptr<float>() + 6 * row, 6, copies[k]->input<float>("x").begin());
      copies[k]->run();
      std::ranges::copy(copies[k]->output<float>("logits"), looped[k].data_ptr<float>() + 3 * row);
      batched[k] = copies[k]->forward(inputs[k].select({"x"})).get("logits");
    }
  };
  std::thread other(work, 1);
  work(0);
  other.join();
  for (const std::size_t k : {0, 1}) {
    CHECK(looped[k].allclose(inputs[k].get("logits"), 1e-4, 1e-5));
    CHECK(batched[k].allclose(inputs[k].get("logits"), 1e-4, 1e-5));
  }
}

}  // namespace tensordict::compile_test
