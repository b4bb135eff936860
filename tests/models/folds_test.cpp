#include <tensordict/models/registry.h>
#include <tensordict/nn/fold.h>

#include <nn/differences.h>
#include <nn/forests.h>
#include <support/files.h>

using namespace tensordict;
using namespace tensordict::testing;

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
