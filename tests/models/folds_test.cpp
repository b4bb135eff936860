#include <tensordict/models/modules.h>
#include <tensordict/models/registry.h>
#include <tensordict/models/train.h>
#include <tensordict/nn/fold.h>

#include <nn/differences.h>
#include <nn/forests.h>
#include <support/files.h>

namespace tensordict::testing::folds_test {

namespace {

ModulePtr build_on_forests(const std::string& model) {
  const TempDir folder;
  return load_pipeline(
      folder.write("model.yaml", "inputs: {x: {shape: [5]}, parent: {shape: [], dtype: int64}}\nmodel: " + model));
}

TensorDict some_forest() { return {{{"x", at::randn({40, 5})}, {"parent", random_parents(40, 1)}}, {40}}; }

}  // namespace

TEST_CASE("tree_lstm follows the equations of its paper") {
  const ModulePtr model = build_on_forests("{type: tree_lstm, in_keys: [x], out_keys: [h, c], hidden_size: 4}");
  const auto weights = model->named_parameters();
  const TensorDict forest = model->forward(some_forest());
  CHECK(forest.keys() == Keys{"x", "parent", "h", "c"});
  const Tensor h = forest.get("h"), c = forest.get("c");
  for (int64_t row = 0; row < forest.size(0); ++row) {
    const Tensor x = forest.get("x")[row], children = at::tensor(children_of(forest.get("parent"), row), at::kLong);
    const auto own = [&](const std::string& name) {
      return at::linear(x, weights[name + ".weight"], weights[name + ".bias"]);
    };
    const auto iou =
        (own("cell.input.gates") + at::linear(h.index({children}).sum(0), weights["cell.state.gates.weight"])).chunk(3);
    const Tensor f =
        (own("cell.input.forget") + at::linear(h.index({children}), weights["edge.forget.weight"])).sigmoid();
    check_near(c[row], iou[0].sigmoid() * iou[2].tanh() + (f * c.index({children})).sum(0));
    check_near(h[row], iou[1].sigmoid() * c[row].tanh());
  }
  check_near(model->deep_copy()->forward(forest.copy()).get("h"), h);
  CHECK(build_on_forests("{type: tree_lstm, in_keys: [x], out_keys: [x], hidden_size: 4}")
            ->forward(some_forest())
            .keys() == Keys{"x", "parent"});
}

TEST_CASE("fold_up and fold_down go around built-in types, which get zeros where nothing is sent") {
  const TensorDict forest = some_forest();
  const Tensor x = forest.get("x"), parent = forest.get("parent");
  const Tensor h = build_on_forests(R"({type: fold_up, zeros: {h: [5]}, reduce: mean,
      cell: {type: add, in_keys: [x, children.h], out_keys: [h]},
      edge: {type: add, in_keys: [h, parent.x], out_keys: [h]}})")
                       ->forward(forest.copy())
                       .get("h");
  const Tensor g =
      build_on_forests("{type: fold_down, zeros: {g: [5]}, cell: {type: add, in_keys: [x, parent.g], out_keys: [g]}}")
          ->forward(forest.copy())
          .get("g");
  for (int64_t row = 0; row < forest.size(0); ++row) {
    const Tensor children = at::tensor(children_of(parent, row), at::kLong);
    check_near(h[row], children.numel() == 0 ? x[row] : 2 * x[row] + h.index({children}).mean(0));
    check_near(g[row], parent[row].item<int64_t>() < 0 ? x[row] : x[row] + g[parent[row]]);
  }
  const ModulePtr recurrent = build_on_forests(
      "{type: fold_down, out_keys: [y], cell: {type: gru, in_keys: [x], state_keys: [parent.h], out_keys: [y, h], "
      "hidden_size: 3}}");
  CHECK(recurrent->forward(forest.copy()).keys() == Keys{"x", "parent", "y"});
}

TEST_CASE("A mistake in a fold's section is named") {
  CHECK_ERROR(ConfigError, "give its shape in zeros",
              build_on_forests("{type: fold_up, cell: {type: add, in_keys: [x, children.h], out_keys: [h]}}"));
  CHECK_ERROR(ConfigError, "reduce",
              build_on_forests("{type: fold_up, reduce: min, cell: {type: tanh, in_keys: [x]}}"));
  CHECK_ERROR(ConfigError, "for a node of level 0",
              build_on_forests(
                  "{type: fold_up, zeros: {h: [2]}, cell: {type: concat, in_keys: [x, children.h], out_keys: [h]}}"));
}

TEST_CASE("Trainer plans a fold and the steps around it for forests of any size, unless it is told not to") {
  at::manual_seed(0);
  const Tensor labels = at::randint(3, {600});
  const TensorDict trees({{"x", at::randn({600, 5})},
                          {"parent", random_parents(600, 2)},
                          {"label", labels},
                          {"labelled", at::rand({600}).lt(0.8)}},
                         {600});
  const ModulePtr start = build_on_forests(R"({type: sequential, modules: [
      {type: linear, in_keys: [x], out_features: 7}, {type: dropout, in_keys: [x], p: 0.2},
      {type: tree_lstm, in_keys: [x], out_keys: [h], hidden_size: 4},
      {type: linear, in_keys: [h], out_keys: [logits], out_features: 3}]})");
  std::vector<ModulePtr> trained;
  for (const bool accelerate : {false, true}) {
    TrainOptions options{.steps = 12, .batch_size = 6};
    options.accelerate = accelerate;
    Trainer trainer(trained.emplace_back(start->deep_copy()), std::make_shared<CrossEntropyLoss>("logits", "label"),
                    make_forest_data(trees), options);
    const PlanProfile profile;
    trainer.run();
    if (tensordict::detail::element_kernels() == nullptr) continue;
    CHECK(c10::Join("; ", profile.fallbacks()).empty());
    for (const char* name : {"product [rows, 5, 7]", "product [rows, 4, 12]", "log_softmax [rows, 3]"}) {
      CAPTURE(name);
      CHECK((std::ranges::count(profile.kernels(), name, &PlanProfile::Kernel::name) > 0) == accelerate);
    }
  }
  for (std::size_t i = 0; i < start->parameters().size(); ++i)
    check_near(trained[1]->parameters()[i] - start->parameters()[i],
               trained[0]->parameters()[i] - start->parameters()[i]);
}

}  // namespace tensordict::testing::folds_test
