#include <tensordict/core/ops.h>
#include <tensordict/nn/make_module.h>
#include <tensordict/nn/sequential.h>
#include <tensordict/nn/state.h>

#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/dropout.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/rnn.h>

#include <support/errors.h>

#include <sstream>

namespace tensordict::module_test {

using at::Tensor;
using Steps = std::vector<SequentialTensorDict::Step>;

namespace {

class Shift : public TensorDictModule {
 public:
  explicit Shift(int64_t width)
      : TensorDictModule({"x"}, {"y"}, {"gain"}), shift_(register_parameter("shift", torch::rand({width}))) {}

 private:
  void compute(TensorDict& td) override {
    td.set("scratch", td.get("x") * td.get("gain", torch::ones({})));
    td.set("y", td.get("scratch") + shift_);
  }
  Tensor shift_;
};

class Forgetful : public TensorDictModule {
 public:
  Forgetful() : TensorDictModule({"x"}, {"never"}) {}

 private:
  void compute(TensorDict& /*td*/) override {}
};

/// Its clones share the part, since a function is copied as it is.
class Holder : public TensorDictModule {
 public:
  explicit Holder(const std::function<ModulePtr()>& part) : TensorDictModule({}, {}) {
    register_module("part", part());
  }

 private:
  void compute(TensorDict& /*td*/) override {}
};

ModulePtr linear(const Key& in, const Key& out) { return make_module(torch::nn::Linear(3, 3), Keys{in}, Keys{out}); }

std::shared_ptr<SequentialTensorDict> sequence(Steps steps) {
  return std::make_shared<SequentialTensorDict>(std::move(steps));
}

TensorDict batch() { return TensorDict({{"x", torch::rand({4, 2, 3})}}, {4, 2}); }

}  // namespace

TEST_CASE("a missing input names the step, the key and the nearest key before any step runs") {
  SequentialTensorDict model(Steps{{"first", linear("x", "h")}, {"body", sequence({{"head", linear("obs", "y")}})}});
  TensorDict td = batch().set("osb", torch::rand({4, 2, 3}));
  CHECK_ERROR(KeyError, R"(step "body.head" (Linear)", model.forward(td));
  CHECK_ERROR(KeyError, R"(input "obs" is missing; did you mean "osb"?)", model.forward(td));
  CHECK(!td.contains("h"));
}

TEST_CASE("an error inside a step keeps its type and names the path once") {
  const ModulePtr reduce = make_module([](const Tensor& x) { return x.sum(); }, {"x"}, {"y"});
  SequentialTensorDict model(Steps{{"outer", sequence({{"inner", reduce}})}});
  CHECK_THROWS_WITH(model.forward(batch()), Catch::Matchers::StartsWith(R"(step "outer.inner" (Function): set)"));
  CHECK_THROWS_AS(model.forward(batch()), ShapeError);
  SequentialTensorDict narrow(make_module(torch::nn::Linear(5, 1), {"x"}, {"y"}));
  CHECK_ERROR(Error, R"(step "0" (Linear)", narrow.forward(batch()));
}

TEST_CASE("outputs and out keys must agree") {
  const auto one = [](const Tensor& x) { return x; };
  const auto two = [](const Tensor& x) { return std::pair(x, x); };
  CHECK_ERROR(KeyError, "returned 2 tensors for 1", make_module(two, {"x"}, {"a"})->forward(batch()));
  CHECK_ERROR(KeyError, "returned 1 tensors for 2", make_module(one, {"x"}, {"a", "b"})->forward(batch()));
  CHECK_ERROR(KeyError, R"("never" was declared but not written)", Forgetful().forward(batch()));
  CHECK_ERROR(KeyError, R"("a" is repeated)", make_module(two, {"x"}, {"a", "a"}));
  CHECK_ERROR(KeyError, "lies inside", make_module(two, {"x"}, {{"a", "b"}, "a"}));
  CHECK_ERROR(KeyError, "2 in_keys for a function that takes 1", make_module(one, {"x", "z"}, {"a"}));
  CHECK(make_module(two, {"x"}, {"_", "_"})->forward(batch()).keys() == Keys{"x"});
}

TEST_CASE("make_module takes any number of inputs and flattens nested tuples") {
  const torch::nn::LSTM lstm(torch::nn::LSTMOptions(3, 5).batch_first(true));
  TensorDict td({{"x", torch::rand({4, 2, 3})}}, {});
  make_module(lstm, {"x"}, {"y", "_", "c"})->forward(td);
  CHECK(td.get("c").equal(std::get<1>(std::get<1>(lstm.ptr()->forward(td.get("x"))))));

  make_module([](const auto& a, const auto& b) { return a - b; }, {"y", "y"}, {"zero"})->forward(td);
  CHECK(td.get("zero").equal(torch::zeros({4, 2, 5})));
  make_module([](const std::vector<Tensor>& all) { return at::cat(all, -1); }, {"x", "y", "x"}, {"all"})->forward(td);
  CHECK(td.get("all").size(-1) == 11);
  make_module([] { return std::vector{torch::ones({1}), torch::ones({2})}; }, {}, {"a", "b"})->forward(td);
  CHECK(td.get("b").numel() == 2);
}

TEST_CASE("forward into another tensordict leaves the input alone") {
  Shift shift(3);
  const TensorDict td = batch().set("gain", torch::zeros({4, 2, 1}));
  const TensorDict out = td.empty();
  CHECK(shift.forward(td, out).is_same(out));
  CHECK(td.keys() == Keys{"x", "gain"});
  CHECK(out.keys() == Keys{"y"});
  CHECK(out.get("y").equal(shift.parameters()[0].expand({4, 2, 3})));
}

TEST_CASE("other kinds receive only the out keys") {
  Shift shift(3);
  const TensorDict source = batch();
  const Tensor expected = source.get("x") + shift.parameters()[0];
  const std::vector<TensorDict> members = source.clone().unbind();

  SECTION("a lazy stack") {
    shift.forward(lazy_stack(members));
    CHECK(members[1].keys() == Keys{"x", "y"});
    CHECK(stack(members).get("y").equal(expected));
  }
  SECTION("a lazy stack with another leaf of differing widths") {
    for (int64_t i = 0; i < std::ssize(members); ++i) members[i]["ragged"] = torch::zeros({2, i + 1});
    CHECK(shift.forward(lazy_stack(members)).get("y").equal(expected));
  }
  SECTION("a lazy stack in which only one member has an optional input") {
    members[0]["gain"] = torch::ones({2, 3});
    CHECK_THROWS_AS(shift.forward(lazy_stack(members)), KeyError);
  }
  SECTION("a view") {
    shift.forward(source.transpose(0, 1));
    CHECK(source.keys() == Keys{"x", "y"});
    CHECK(source.get("y").equal(expected));
  }
  SECTION("some rows") {
    shift.forward(source.sub({2}));
    CHECK(source.keys() == Keys{"x", "y"});
    CHECK(source.get("y")[2].equal(expected[2]));
  }
}

TEST_CASE("a sequence reads the keys that no earlier step wrote") {
  const SequentialTensorDict model(linear("a", "b"), sequence({linear("b", "a"), linear("c", {"d", "e"})}),
                                   std::make_shared<Shift>(3));
  CHECK(model.in_keys() == Keys{"a", "c", "x"});
  CHECK(model.optional_keys() == Keys{"gain"});
  CHECK(model.out_keys() == Keys{"b", "a", {"d", "e"}, "y"});
  CHECK_ERROR(KeyError, "two steps", sequence({{"a", linear("x", "y")}, {"a", linear("x", "y")}}));
  CHECK_ERROR(KeyError, "contains a dot", sequence({{"a.b", linear("x", "y")}}));
  CHECK_ERROR(TypeError, "null", sequence({ModulePtr()}));
}

TEST_CASE("select_subsequence keeps the steps that an output needs, and shares their weights") {
  SequentialTensorDict model(Steps{{"dead", linear("unused", "h")},
                                   {"trunk", linear("x", "h")},
                                   {"heads", sequence({{"actor", linear("h", "a")}, {"critic", linear("h", "v")}})}});
  const auto actor = model.select_subsequence({"a"});
  CHECK(actor->in_keys() == Keys{"x"});
  CHECK(actor->out_keys() == Keys{"h", "a"});
  CHECK(actor->named_parameters()["heads.actor.weight"].is_same(model.named_parameters()["heads.actor.weight"]));
  const TensorDict td = batch().set("unused", torch::rand({4, 2, 3}));
  CHECK(actor->forward(td.copy()).get("a").equal(model.forward(td).get("a")));
  CHECK_ERROR(KeyError, "no step writes", model.select_subsequence({"nothing"}));
}

TEST_CASE("select_subsequence keeps the mode of each sequence, and changes no step's") {
  for (const bool training : {false, true}) {
    const ModulePtr trunk = linear("x", "h"), actor = linear("h", "a");
    const auto heads = sequence({{"actor", actor}, {"critic", linear("h", "v")}});
    SequentialTensorDict model(Steps{{"trunk", trunk}, {"heads", heads}});
    model.train(training);
    CHECK(model.select_subsequence({"a"})->is_training() == training);
    CHECK(model.select_subsequence({})->is_training() == training);

    trunk->train(!training);
    heads->train(!training);
    actor->train(training);
    const auto part = model.select_subsequence({"a"});
    CHECK(part->is_training() == training);
    CHECK(part->steps()[1].module->is_training() == !training);
    CHECK(trunk->is_training() == !training);
    CHECK(actor->is_training() == training);
  }
}

TEST_CASE("a new sequence is in evaluation mode if all of its steps are") {
  const ModulePtr first = linear("x", "h"), second = linear("h", "y");
  first->eval();
  CHECK(sequence({first, second})->is_training());
  CHECK(!sequence({first})->is_training());
  CHECK(sequence({})->is_training());
  CHECK((!first->is_training() && second->is_training()));
}

TEST_CASE("cloning keeps the mode of each part, in the copy and in the original") {
  const ModulePtr dropout = make_module(torch::nn::Dropout(), {"x"}, {"y"});
  const auto holder = make_cloneable<Holder>(std::function<ModulePtr()>([&] { return ModulePtr(dropout); }));
  const auto model = sequence({linear("x", "h"), linear("h", "a"), holder});
  dropout->eval();
  model->steps()[1].module->eval();
  const auto modes = [](const ModulePtr& module) {
    std::vector<bool> each;
    for (const auto& part : module->modules()) each.push_back(part->is_training());
    return each;
  };
  const std::vector<bool> expected{true, true, false, true, false};
  CHECK(modes(model->deep_copy()) == expected);
  CHECK(modes(model) == expected);
}

TEST_CASE("shared weights are listed once, and stay shared in a clone") {
  const torch::nn::Linear layer(3, 3);
  const ModulePtr step = make_module(layer, {"x"}, {"x"});
  SequentialTensorDict model(step, step, sequence({step}), make_module(layer, {"x"}, {"y"}));
  CHECK(model.parameters().size() == 2);
  CHECK(state_dict(model).keys() == Keys{"0"});
  const ModulePtr copy = model.deep_copy();
  CHECK(copy->parameters().size() == 2);
  CHECK(equal(copy->forward(batch().zero_()), model.forward(batch().zero_())));

  TensorDict state = state_dict(model).set({"3", "bias"}, layer->bias.detach().clone());
  CHECK_NOTHROW(load_state_dict(*copy, state));
  CHECK_ERROR(KeyError, "tied", load_state_dict(*copy, state.set({"3", "bias"}, torch::ones({3}))));
}

TEST_CASE("a cloned pipeline gives equal outputs from separate storage") {
  SequentialTensorDict model(linear("x", "x"), make_cloneable<Shift>(3),
                             make_module(torch::nn::BatchNorm1d(2), {"y"}, {"y"}),
                             make_module(torch::nn::Dropout(), {"y"}, {"y"}));
  model.forward(batch());
  model.eval();
  model.parameters()[0].set_requires_grad(false);
  const TensorDict td = batch();
  const TensorDict expected = model.forward(td.copy());

  at::manual_seed(1);
  const Tensor next = torch::rand({3});
  at::manual_seed(1);
  const ModulePtr copy = model.deep_copy()->deep_copy();
  CHECK(torch::rand({3}).equal(next));

  CHECK(!copy->parameters()[0].requires_grad());
  CHECK(equal(state_dict(*copy), state_dict(model)));
  state_dict(model).zero_();
  CHECK(equal(copy->forward(td.copy()), expected));
}

TEST_CASE("a module that cannot be rebuilt refuses to be cloned") {
  const SequentialTensorDict model(std::make_shared<Shift>(3));
  CHECK_ERROR(TypeError, "Shift cannot be rebuilt; make it with make_cloneable", model.clone());
}

TEST_CASE("load_state_dict lists every mismatch and changes nothing") {
  SequentialTensorDict model(Steps{{"trunk", linear("x", "h")}, {"head", linear("h", "y")}});
  const TensorDict before = state_dict(model).clone();
  TensorDict state = before.clone().fill_(1);
  state.rename_key({"head", "bias"}, {"head", "bais"}).set({"trunk", "bias"}, torch::ones({4}));
  CHECK_ERROR(KeyError,
              "missing: head.bias\n  unexpected: head.bais\n  misshapen: trunk.bias (shape [4], expected [3])",
              load_state_dict(model, state));
  CHECK_ERROR(ShapeError, "trunk.bias", load_state_dict(model, state.rename_key({"head", "bais"}, {"head", "bias"})));
  CHECK(equal(state_dict(model), before));

  const TensorDict twos = before.clone().fill_(2);
  load_state_dict(model, twos.flatten_keys().to(at::kDouble));
  CHECK(equal(state_dict(model), twos));
}

TEST_CASE("casting a module leaves integer buffers alone") {
  SequentialTensorDict model(make_module(torch::nn::BatchNorm1d(2), {"x"}, {"y"}));
  model.to(at::kDouble);
  CHECK(model.named_buffers()["0.num_batches_tracked"].scalar_type() == at::kLong);
  CHECK(model.forward(batch().to(at::kDouble)).get("y").scalar_type() == at::kDouble);
}

TEST_CASE("each module prints as one line with its keys") {
  std::ostringstream text;
  text << SequentialTensorDict(Steps{{"first", linear("obs", "x")}, {"second", std::make_shared<Shift>(3)}});
  CHECK(text.str() ==
        "SequentialTensorDict [obs, gain?] -> [x, y](\n"
        "  (first): Linear(in_features=3, out_features=3, bias=true) [obs] -> [x]\n"
        "  (second): Shift [x, gain?] -> [y]\n"
        ")");
}

}  // namespace tensordict::module_test
