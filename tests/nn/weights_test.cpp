#include <tensordict/core/ops.h>
#include <tensordict/nn/accelerate.h>
#include <tensordict/nn/compile.h>
#include <tensordict/nn/ensemble.h>
#include <tensordict/nn/linear.h>
#include <tensordict/nn/make_module.h>
#include <tensordict/nn/sequential.h>
#include <tensordict/nn/state.h>
#include <tensordict/nn/weights.h>

#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/rnn.h>

#include <support/errors.h>

namespace tensordict::weights_test {

using at::Tensor;

namespace {

ModulePtr small_net(int64_t width, Tensor (*activation)(const Tensor&) = at::tanh) {
  return std::make_shared<SequentialTensorDict>(make_module(torch::nn::Linear(3, width), {"x"}, {"h"}),
                                                make_module(activation, {"h"}, {"h"}),
                                                make_module(std::make_shared<Linear>(width, 2), {"h"}, {"y"}));
}

/// One layer twice, a batch norm and an LSTM, which hands ATen a list of weights.
ModulePtr mixed_net() {
  const torch::nn::Linear twice(3, 3);
  return std::make_shared<SequentialTensorDict>(
      make_module(twice, {"x"}, {"h"}), make_module(torch::nn::BatchNorm1d(3), {"h"}, {"h"}),
      make_module(twice, {"h"}, {"h"}), make_module([](const Tensor& h) { return h.unsqueeze(1); }, {"h"}, {"h"}),
      make_module(torch::nn::LSTM(3, 2), {"h"}, {"y", "_", "_"}));
}

TensorDict some_rows(int64_t rows = 6) { return {{{"x", at::randn({rows, 3})}}, {rows}}; }

TensorDict gradients_of(const Tensor& y, const TensorDict& weights, bool create_graph = false) {
  const Tensor loss = y.square().sum();
  return weights.apply([&](const Tensor& weight) {
    return torch::autograd::grad({loss}, {weight}, {}, /*retain_graph=*/true, create_graph)[0];
  });
}

struct SavingProduct : torch::autograd::Function<SavingProduct> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& x, const Tensor& gain) {
    context->save_for_backward({x, gain});
    return x * gain;
  }
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 torch::autograd::variable_list grads) {
    const auto saved = context->get_saved_variables();
    return {grads[0] * saved[1], (grads[0] * saved[0]).sum(0)};
  }
};

class Gained : public TensorDictModule {
 public:
  using Function = std::function<Tensor(const Tensor& x, const Tensor& gain)>;
  explicit Gained(Function function) : TensorDictModule({"x"}, {"y"}), function_(std::move(function)) {}

 private:
  void compute(TensorDict& td) override { td.set("y", function_(td.get("x"), gain_)); }

  Function function_;
  Tensor gain_ = register_parameter("gain", at::ones({3}));
};

}  // namespace

TEST_CASE("call_with gives the results, gradients and buffers of a module that has those weights") {
  at::manual_seed(0);
  const auto wide = [] { return small_net(512); };
  for (const auto& make : {+wide, mixed_net}) {
    for (const bool is_accelerated : {false, true}) {
      const ModulePtr module = is_accelerated ? accelerate(make()) : make(), other = make(), oracle = make();
      load_state_dict(*oracle, state_dict(*other));
      const TensorDict rows = some_rows(1024), weights = state_dict(*other).update(parameter_dict(*other));
      module->forward(rows.copy());
      const TensorDict before = state_dict(*module).clone();
      const Tensor found = call_with(*module, weights, rows.copy()).get("y");
      const Tensor wanted = oracle->forward(rows.copy()).get("y");
      CHECK(found.allclose(wanted, 1e-4, 1e-5));
      CHECK(allclose(gradients_of(found, parameter_dict(*other)), gradients_of(wanted, parameter_dict(*oracle)), 1e-3,
                     1e-2));
      CHECK(allclose(state_dict(*other), state_dict(*oracle), 1e-4, 1e-5));
      found.sum().backward();
      for (const Tensor& own : module->parameters()) CHECK((own.requires_grad() && !own.grad().defined()));
      const at::NoGradGuard no_grad;
      CHECK(call_with(*module, weights, rows.copy()).get("y").allclose(wanted, 1e-4, 1e-5));
      CHECK(equal(state_dict(*module), before));
    }
  }
}

TEST_CASE("gradients pass through a step of gradient descent to the module's own weights") {
  const auto module = std::make_shared<Gained>([](const Tensor& x, const Tensor& gain) { return x * gain.square(); });
  const TensorDict rows = some_rows(), own = parameter_dict(*module);
  const auto descend = [](const Tensor& weight, const Tensor& gradient) { return weight - 0.01 * gradient; };
  const TensorDict adapted = own.apply(gradients_of(module->forward(rows.copy()).get("y"), own, true), descend);
  const Tensor x = rows.get("x"), gain = own.get("gain");
  const Tensor by_hand = x * descend(gain, 4 * x.square().sum(0) * gain.pow(3)).square();
  CHECK(
      allclose(gradients_of(call_with(*module, adapted, rows.copy()).get("y"), own), gradients_of(by_hand, own), 1e-4));
}

TEST_CASE("call_with takes some of the weights, also the module's own in other places, and may be accelerated") {
  const torch::nn::Linear a(3, 3), b(3, 3);
  const auto module =
      std::make_shared<SequentialTensorDict>(make_module(a, {"x"}, {"h"}), make_module(b, {"h"}, {"y"}));
  const TensorDict crossed({{"0.weight", b->weight}, {{"1", "weight"}, a->weight}}, {});
  const auto call = [&](const Tensor& x) { return call_with(*module, crossed, {{{"x", x}}, {6}}).get("y"); };
  const ModulePtr plain = make_module(call, {"x"}, {"y"});
  const TensorDict rows = some_rows(), own = parameter_dict(*module);
  const Tensor wanted = at::linear(at::linear(rows.get("x"), b->weight, a->bias), a->weight, b->bias);
  for (const ModulePtr& outer : {plain, ModulePtr(accelerate(plain))}) {
    CHECK(allclose(gradients_of(outer->forward(rows.copy()).get("y"), own), gradients_of(wanted, own), 1e-4, 1e-5));
  }
  CHECK_ERROR(Error, "call_with cannot be compiled", compile(*plain, rows));
}

TEST_CASE("call_with refuses what does not fit, and leaves the module as it was") {
  const ModulePtr module = mixed_net();
  const TensorDict before = state_dict(*module).clone(), weights = state_dict(*mixed_net()), rows = some_rows();
  const auto with = [&](const Key& key, const Tensor& value) {
    call_with(*module, weights.copy().set(key, value), rows);
  };
  CHECK_ERROR(KeyError, "no weight \"0.wieght\"", with({"0", "wieght"}, at::ones({3, 3})));
  CHECK_ERROR(KeyError, "is tied to \"0.bias\"", with({"2", "bias"}, at::ones({3})));
  CHECK_ERROR(ShapeError, "has shape [4], expected [3]", with({"0", "bias"}, at::ones({4})));
  CHECK_ERROR(TypeError, "is Double", with({"0", "bias"}, at::ones({3}, at::kDouble)));
  CHECK_THROWS_AS(call_with(*module, weights, {{{"x", at::ones({6, 4})}}, {6}}), Error);
  CHECK(equal(state_dict(*module), before));
  for (const Tensor& own : module->parameters()) CHECK((own.is_leaf() && own.requires_grad()));
}

TEST_CASE("a weight that outlasts call_with is the given one, or is refused") {
  const TensorDict weights({{"gain", at::rand({3}).requires_grad_()}}, {}), rows = some_rows(3);
  Gained itself([](const Tensor&, const Tensor& gain) { return gain; });
  CHECK(call_with(itself, weights, rows.copy()).get("y").is_same(weights.get("gain")));
  Gained saving([](const Tensor& x, const Tensor& gain) { return SavingProduct::apply(x, gain); });
  CHECK_ERROR(Error, "weight.alias()", call_with(saving, weights, rows.copy()));
  Gained mended([](const Tensor& x, const Tensor& gain) { return SavingProduct::apply(x, gain.alias()); });
  CHECK(allclose(gradients_of(call_with(mended, weights, rows.copy()).get("y"), weights),
                 gradients_of(rows.get("x") * weights.get("gain"), weights)));
}

TEST_CASE("an ensemble stacks what its members write, on their weights as they then are") {
  at::manual_seed(0);
  const std::vector<ModulePtr> members{small_net(8), small_net(8, at::relu), small_net(5)};
  const auto ensemble = std::make_shared<Ensemble>(members, Keys{"y"});
  const ModulePtr fast = accelerate(ensemble);
  const TensorDict rows = some_rows(), weights = parameter_dict(*ensemble);
  CHECK(weights.get({"2", "0", "bias"}).is_same(parameter_dict(*members[2]).get({"0", "bias"})));
  for (const bool is_accelerated : {true, true, false}) {
    ensemble->set_accelerated(is_accelerated);
    state_dict(*members[1]).get({"0", "weight"}).normal_();
    std::vector<Tensor> each;
    each.reserve(members.size());
    for (const ModulePtr& member : members) each.push_back(member->forward(rows.copy()).get("y"));
    const Tensor wanted = at::stack(each, 1);
    for (const ModulePtr& module : {ModulePtr(ensemble), fast}) {
      const TensorDict out = module->forward(rows.copy());
      CHECK(out.keys() == Keys{Key("x"), Key("y")});
      CHECK(out.get("y").allclose(wanted, 1e-4, 1e-5));
      CHECK(allclose(gradients_of(out.get("y"), weights), gradients_of(wanted, weights), 1e-3, 1e-4));
    }
    for (const ModulePtr& module : {ensemble->deep_copy(), ModulePtr(compile(*ensemble, some_rows(4)))}) {
      CHECK(module->forward(rows.copy()).get("y").allclose(wanted, 1e-4, 1e-5));
    }
    CHECK(ensemble->forward(rows.reshape({2, 3})).get("y").allclose(wanted.view({2, 3, 3, 2}), 1e-4, 1e-5));
  }
}

TEST_CASE("an ensemble says which member or key does not fit") {
  const ModulePtr other = make_module(torch::nn::Linear(4, 2), {"x"}, {"y"});
  CHECK(Ensemble({small_net(8), other}).out_keys() == Keys{"y"});
  CHECK_ERROR(Error, "step \"1\"", Ensemble({small_net(8), other}).forward(some_rows()));
  CHECK_ERROR(KeyError, "member 1 does not write \"h\"", Ensemble({small_net(8), other}, {"h"}));
  CHECK_ERROR(ShapeError, "\"h\"", Ensemble({small_net(8), small_net(5)}).forward(some_rows()));
  CHECK_ERROR(KeyError, "no key that all", Ensemble({other, make_module(torch::nn::Linear(4, 2), {"x"}, {"z"})}));
  CHECK_ERROR(TypeError, "none may be null", Ensemble({other, nullptr}));
}

}  // namespace tensordict::weights_test
