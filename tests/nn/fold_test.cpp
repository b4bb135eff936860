// Folds against plain recursion, which calls the cell for one node at a time.

#include <tensordict/core/ops.h>
#include <tensordict/nn/compile.h>
#include <tensordict/nn/fold.h>
#include <tensordict/nn/linear.h>
#include <tensordict/nn/make_module.h>
#include <tensordict/nn/sequential.h>
#include <tensordict/nn/state.h>

#include <catch2/generators/catch_generators.hpp>
#include <torch/csrc/autograd/autograd.h>

#include <sstream>

#include "differences.h"
#include "forests.h"

namespace tensordict::testing::fold_test {

namespace {

constexpr int64_t kWidth = 6;

class Cell : public TensorDictModule {
 public:
  explicit Cell(const std::string& from) : TensorDictModule({"x"}, {"h", {"more", "y"}}, {Key{from, "h"}}) {}

  std::vector<int64_t> sizes;  // of each call
  std::function<Tensor(const Tensor&)> twist = [](const Tensor& x) { return x; };

 private:
  void compute(TensorDict& td) override {
    sizes.push_back(td.size(0));
    Tensor sum = own_->forward(td.get("x"));
    if (td.contains(optional_keys()[0])) sum = sum + sent_->forward(td.get(optional_keys()[0]));
    td.set("h", twist(sum).tanh()).set({"more", "y"}, sum.square().sum(-1));
  }

  std::shared_ptr<Linear> own_ = register_module("own", std::make_shared<Linear>(kWidth, kWidth));
  std::shared_ptr<Linear> sent_ = register_module("sent", std::make_shared<Linear>(kWidth, kWidth));
};

class Edge : public TensorDictModule {
 public:
  Edge() : TensorDictModule({"h", "x", {"parent", "x"}}, {"h"}) {}

 private:
  void compute(TensorDict& td) override {
    td.set("h", gate_->forward(td.get("x") - 2 * td.get({"parent", "x"})).sigmoid() * td.get("h"));
  }

  std::shared_ptr<Linear> gate_ = register_module("gate", std::make_shared<Linear>(kWidth, kWidth));
};

TensorDict random_forest(int64_t count, std::uint32_t seed) {
  at::manual_seed(seed);
  return {{{"x", at::randn({count, kWidth}).requires_grad_()}, {"parent", random_parents(count, seed)}}, {count}};
}

TensorDict by_recursion(const ForestFold& fold, const TensorDict& forest) {
  const bool goes_up = dynamic_cast<const FoldUp*>(&fold) != nullptr;
  const FoldOptions& options = fold.options();
  std::vector<TensorDict> nodes = forest.select({"x"}).split(1);
  const std::function<void(int64_t)> visit = [&](int64_t row) {
    if (!goes_up) fold.cell()->forward(nodes[row]);
    std::vector<Tensor> messages;
    for (const int64_t child : children_of(forest.get("parent"), row)) {
      if (!goes_up) nodes[child].set({"parent", "h"}, nodes[row].get("h"));
      visit(child);
      TensorDict both = nodes[child].copy().set({"parent", "x"}, nodes[row].get("x"));
      messages.push_back((options.edge ? options.edge->forward(both) : both).get("h"));
    }
    if (!goes_up) return;
    if (!messages.empty()) {
      const Tensor all = at::stack(messages);
      nodes[row].set({"children", "h"}, options.reduce == Reduce::Sum    ? all.sum(0)
                                        : options.reduce == Reduce::Mean ? all.mean(0)
                                                                         : all.amax(0));
    }
    fold.cell()->forward(nodes[row]);
  };
  for (const int64_t root : children_of(forest.get("parent"), -1)) visit(root);
  for (TensorDict& node : nodes) node = node.select(fold.out_keys());
  return cat(nodes);
}

/// The outputs, and the derivatives of a weighted sum of them by the input and the weights.
std::vector<Tensor> observe(const TensorDictModule& fold, const TensorDict& forest, const TensorDict& result,
                            bool twice = false) {
  std::vector<Tensor> seen, leaves = fold.parameters();
  leaves.push_back(forest.get("x"));
  Tensor total = at::zeros({});
  for (const Key& key : fold.out_keys()) {
    const Tensor& output = seen.emplace_back(result.get(key));
    total = total + (output * at::arange(output.numel()).cos().view(output.sizes())).sum();
  }
  if (twice) total = torch::autograd::grad({total}, {leaves.back()}, {}, true, true)[0].square().sum();
  for (const Tensor& grad : torch::autograd::grad({total}, leaves, {}, false, false, true)) seen.push_back(grad);
  return seen;
}

void check_all_near(const std::vector<Tensor>& found, const std::vector<Tensor>& wanted) {
  REQUIRE(found.size() == wanted.size());
  for (std::size_t i = 0; i < found.size(); ++i) {
    CAPTURE(i);
    check_near(found[i], wanted[i]);
  }
}

void check_against_recursion(ForestFold& fold, bool twice = false) {
  for (const int64_t count : {1, 2, 9, 40, 90}) {
    CAPTURE(count);
    const TensorDict forest = random_forest(count, count);
    const std::vector<Tensor> found = observe(fold, forest, fold.forward(forest.copy()), twice);
    check_all_near(found, observe(fold, forest, by_recursion(fold, forest), twice));
  }
}

}  // namespace

TEST_CASE("FoldUp equals recursion in values and gradients") {
  const Reduce reduce = GENERATE(Reduce::Sum, Reduce::Mean, Reduce::Max);
  const bool has_edge = GENERATE(false, true), accelerate = GENERATE(false, true);
  CAPTURE(reduce, has_edge, accelerate);
  FoldUp fold(std::make_shared<Cell>("children"),
              {.edge = has_edge ? std::make_shared<Edge>() : nullptr, .reduce = reduce, .accelerate = accelerate});
  check_against_recursion(fold);
  if (tensordict::detail::element_kernels() != nullptr) CHECK(c10::Join("; ", fold.fallbacks()).empty());
}

TEST_CASE("FoldDown equals recursion in values and gradients") {
  FoldDown fold(std::make_shared<Cell>("parent"), {.accelerate = GENERATE(false, true)});
  check_against_recursion(fold);
}

TEST_CASE("Folds have second derivatives") {
  FoldUp up(std::make_shared<Cell>("children"),
            {.edge = std::make_shared<Edge>(), .reduce = GENERATE(Reduce::Sum, Reduce::Max)});
  check_against_recursion(up, /*twice=*/true);
  FoldDown down(std::make_shared<Cell>("parent"));
  check_against_recursion(down, /*twice=*/true);
}

TEST_CASE("The largest of equal messages shares its gradient, even at zero") {
  const auto cell =
      make_module([](const Tensor& x, const Tensor& below) { return x + below; }, {"x", {"children", "h"}}, {"h"});
  FoldUp fold(cell, {.reduce = Reduce::Max, .zeros = {{"h", {}}}});
  const Tensor x = at::zeros({3}).requires_grad_();
  fold.forward({{{"x", x}, {"parent", at::tensor({-1, 0, 0}, at::kLong)}}, {3}}).get("h")[0].backward();
  CHECK(x.grad().equal(at::tensor({1.0F, 0.5F, 0.5F})));
}

TEST_CASE("A cell is called once for each level, and a step on a node's own entries once for the forest") {
  const auto cell = std::make_shared<Cell>("children");
  const auto early = std::make_shared<Custom>([](const Tensor& x, Custom& self) { return x * self.w[0]; },
                                              std::vector<std::vector<int64_t>>{{kWidth}}, false, "x", "x");
  const auto late = std::make_shared<Custom>([](const Tensor& h, Custom&) { return h + 1; },
                                             std::vector<std::vector<int64_t>>{}, false, "h", "z");
  FoldUp fold(std::make_shared<SequentialTensorDict>(early, cell, late), {.out_keys = {"h", "z"}});
  const TensorDict forest({{"x", at::randn({7, kWidth})}, {"parent", at::tensor({1, 6, 1, 6, -1, 3, -1}, at::kLong)}},
                          {7});
  for (int calls = 1; calls <= 3; ++calls) {
    cell->sizes.clear();
    CHECK(fold.forward(forest.copy()).keys() == Keys{"x", "parent", "h", "z"});
    CHECK(cell->sizes == std::vector<int64_t>{4, 2, 1});
    CHECK(early->calls == calls);
    CHECK(late->calls == 3 * calls);
  }
  check_against_recursion(fold);
}

TEST_CASE("Acceleration changes nothing for a cell that draws, mixes rows, counts or reads") {
  const Tensor mean = at::zeros({kWidth}), variance = at::ones({kWidth});
  int calls = 0;
  const std::vector<std::function<Tensor(const Tensor&)>> twists{
      [](const Tensor& x) { return at::dropout(x, 0.3, true) + at::randn({x.size(0), kWidth}); },
      [&](const Tensor& x) { return at::batch_norm(x, {}, {}, mean, variance, x.size(0) > 2, 0.1, 0.1, false); },
      [](const Tensor& x) { return x - x.mean(0) / 2; },
      [](const Tensor& x) { return x.softmax(0) + x.cumsum(0).flip(0) / 9; },
      [&](const Tensor& x) { return x * (++calls % 5) / x.size(0); },
      [](const Tensor& x) { return x.size(0) > 4 ? x.relu() : x.exp(); },
      [](const Tensor& x) { return x[0][0].item<float>() > 0 ? x : -x; }};
  for (std::size_t i = 0; i < twists.size(); ++i) {
    const auto cell = std::make_shared<Cell>("children");
    cell->twist = twists[i];
    FoldUp fold(cell);
    for (const int64_t count : {30, 12, 70}) {
      CAPTURE(i, count);
      std::array<std::vector<Tensor>, 2> seen;
      for (const bool accelerate : {false, true}) {
        fold.set_accelerated(accelerate);
        calls = 0;
        mean.zero_();
        variance.fill_(1);
        const TensorDict forest = random_forest(count, count);
        std::vector<Tensor>& own = seen[accelerate ? 1 : 0] = observe(fold, forest, fold.forward(forest.copy()));
        own.insert(own.end(), {at::rand({2}), mean.clone(), variance.clone(), at::full({}, calls)});
      }
      check_all_near(seen[1], seen[0]);
    }
  }
}

TEST_CASE("A fold may be a part of another module, and its cell may change its inputs in place") {
  const auto cell =
      make_module([](const Tensor& x, const Tensor& below) { return x.mul_(2).add_(below.relu_()).tanh(); },
                  {"x", {"children", "h"}}, {"h"});
  const auto inner = std::make_shared<FoldUp>(cell, FoldOptions{.zeros = {{"h", {kWidth}}}});
  const auto pure_cell = make_module([](const Tensor& x, const Tensor& below) { return (2 * x + below.relu()).tanh(); },
                                     {"x", {"children", "h"}}, {"h"});
  FoldUp plain(pure_cell, {.zeros = {{"h", {kWidth}}}, .accelerate = false});
  const ModulePtr outer = accelerate(make_module(
      [&](const Tensor& x, const Tensor& parent) {
        return inner->forward({{{"x", x.sin()}, {"parent", parent}}, parent.sizes()}).get("h") * 3;
      },
      {"x", "parent"}, {"h"}));
  for (const int64_t count : {30, 12, 1, 70, 25}) {
    const TensorDict forest = random_forest(count, count);
    TensorDict wanted = plain.forward(forest.copy().set("x", forest.get("x").sin()));
    check_all_near(observe(plain, forest, outer->forward(forest.copy())),
                   observe(plain, forest, wanted.set("h", wanted.get("h") * 3)));
  }
}

TEST_CASE("A fold in a cell runs on the whole forest, or is refused if it would get single levels") {
  const auto adding = [](const Key& own, const std::string& sender, const std::string& total) {
    return make_module([](const Tensor& x, const Tensor& sent) { return x + sent; }, {own, Key{sender, total}},
                       {Key(total)});
  };
  const FoldOptions of_a{.zeros = {{"a", {kWidth}}}}, of_h{.zeros = {{"h", {kWidth}}}};
  const ModulePtr inner = std::make_shared<FoldDown>(adding("x", "parent", "a"), of_a);
  FoldUp nested(std::make_shared<SequentialTensorDict>(inner, adding("a", "children", "h")), of_h);
  FoldUp outer(adding("a", "children", "h"), of_h);
  for (const int64_t count : {3, 40}) {
    const TensorDict forest = random_forest(count, count);
    check_all_near(observe(nested, forest, nested.forward(forest.copy())),
                   observe(nested, forest, outer.forward(inner->forward(forest.copy()))));
  }
  CHECK_ERROR(ConfigError, "one level at a time",
              FoldUp(std::make_shared<SequentialTensorDict>(adding("y", "children", "x"), inner)));
  CHECK_ERROR(ConfigError, "one level at a time", FoldDown(inner, of_a));
}

TEST_CASE("A fold of integers gives integers") {
  const auto cell =
      make_module([](const Tensor& x, const Tensor& below) { return x + below; }, {"x", {"children", "n"}}, {"n"});
  constexpr int64_t kLarge = int64_t{1} << 40;
  const TensorDict forest({{"x", at::arange(3) + kLarge}, {"parent", at::tensor({-1, 0, 0}, at::kLong)}}, {3});
  const Tensor totals = FoldUp(cell, {.zeros = {{"n", {}}}}).forward(forest.copy()).get("n");
  REQUIRE(totals.scalar_type() == at::kLong);
  CHECK(totals[0].item<int64_t>() == 3 * kLarge + 3);
}

TEST_CASE("Folds clone, save, print, change dtype and nest") {
  const auto make = [] {
    return std::make_shared<SequentialTensorDict>(
        std::make_shared<FoldUp>(make_cloneable<Cell>("children"), FoldOptions{.edge = make_cloneable<Edge>()}),
        make_module(std::make_shared<Linear>(kWidth, kWidth), {"h"}, {"x"}),
        std::make_shared<FoldDown>(make_cloneable<Cell>("parent")));
  };
  const ModulePtr model = make(), copy = model->deep_copy(), loaded = make();
  CHECK(model->in_keys() == Keys{"x", "parent"});
  CHECK(model->named_parameters().contains("0.edge.gate.weight"));
  CHECK_THAT(c10::str(*model), Catch::Matchers::ContainsSubstring("FoldUp [x, parent] -> [h, more.y]"));
  load_state_dict(*loaded, state_dict(*model));
  const TensorDict forest = random_forest(30, 0), wanted = model->forward(forest.copy());
  CHECK(equal(copy->forward(forest.copy()), wanted));
  CHECK(equal(loaded->forward(forest.copy()), wanted));
  CHECK(allclose(accelerate(loaded)->forward(forest.copy()), wanted, 1e-4, 1e-5));
  loaded->to(at::kDouble);
  CHECK(allclose(loaded->forward(forest.to(at::kDouble)), wanted.to(at::kDouble), 1e-4, 1e-5));
  CHECK(model->forward(random_forest(0, 0)).get("h").sizes() == at::IntArrayRef{0, kWidth});
  CHECK_ERROR(Error, "(FoldUp): a fold cannot be compiled or exported", compile(*model, forest));
}

TEST_CASE("A deep chain needs no recursion, forward or backward") {
  constexpr int64_t kDeep = 20'000;
  const auto cell =
      make_module([](const Tensor& x, const Tensor& above) { return x + above; }, {"x", {"parent", "h"}}, {"h"});
  const Tensor x = at::ones({kDeep}).requires_grad_();
  const Tensor h =
      FoldDown(cell, {.zeros = {{"h", {}}}}).forward({{{"x", x}, {"parent", at::arange(kDeep) - 1}}, {kDeep}}).get("h");
  h[-1].backward();
  CHECK(h.equal(x.cumsum(0)));
  CHECK(x.grad().equal(x));
}

TEST_CASE("A fold names what is wrong with its forest or its cell") {
  FoldUp fold(std::make_shared<Cell>("children"));
  const auto run = [&](const Tensor& parent) {
    return fold.forward({{{"x", at::ones({parent.size(0), kWidth})}, {"parent", parent}}, {parent.size(0)}});
  };
  CHECK_ERROR(TreeError, "FoldUp: \"parent\" has a cycle: row 2", run(at::tensor({2, -1, 3, 2}, at::kLong)));
  CHECK_ERROR(TreeError, "row 0 is its own ancestor", run(at::zeros({1}, at::kLong)));
  CHECK_ERROR(TreeError, "the parent of row 1 is 2", run(at::tensor({-1, 2}, at::kLong)));
  CHECK_ERROR(TreeError, "the parent of row 0 is -2", run(at::tensor({-2, 0}, at::kLong)));
  CHECK_ERROR(TypeError, "float32, not int64", run(at::zeros({2})));
  CHECK_ERROR(ShapeError, "\"parent\" has shape [2, 1]", run(at::zeros({2, 1}, at::kLong)));
  CHECK_ERROR(ShapeError, "batch size [nodes]", fold.forward(random_forest(4, 0).unsqueeze(0)));
  CHECK_ERROR(KeyError, "\"parent\" is missing", fold.forward(random_forest(4, 0).exclude({"parent"})));
  CHECK_ERROR(ShapeError, "step \"cell\" (Cell): linear", fold.forward(random_forest(4, 0).set("x", at::ones({4, 2}))));

  const auto reading = [](const Key& key) { return make_module([](const Tensor& x) { return x; }, {key}, {"h"}); };
  CHECK_ERROR(TypeError, "the cell is null", FoldUp(nullptr));
  CHECK_ERROR(KeyError, "does not write \"hh\"", FoldUp(reading({"children", "hh"})));
  CHECK_ERROR(KeyError, "the edge does not write \"h\"",
              FoldUp(std::make_shared<Cell>("children"),
                     {.edge = make_module([](const Tensor& h) { return h; }, {"h"}, {"g"})}));
  CHECK_ERROR(KeyError, "which a root lacks", FoldDown(reading({"parent", "h"})));
  CHECK_ERROR(KeyError, "out_keys has \"g\"", FoldUp(reading("x"), {.out_keys = {"g"}}));
  CHECK_ERROR(ConfigError, "no edge", FoldDown(reading("x"), {.edge = reading("x")}));
}

}  // namespace tensordict::testing::fold_test
