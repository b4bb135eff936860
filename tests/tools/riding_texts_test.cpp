// Texts pass through modules, training, replay and predictions, and change no number on the way.

#include <tensordict/core/tree.h>
#include <tensordict/models/dataset.h>
#include <tensordict/models/modules.h>
#include <tensordict/models/rl.h>
#include <tensordict/models/train.h>
#include <tensordict/nn/accelerate.h>
#include <tensordict/nn/compile.h>
#include <tensordict/nn/fold.h>
#include <tensordict/nn/make_module.h>
#include <tensordict/nn/sequential.h>
#include <tensordict/nn/state.h>

#include "support/errors.h"
#include "tools/training.h"

namespace tensordict::testing::riding_texts_test {

using Strings = std::vector<std::string>;

namespace {

Strings spelled(const at::Tensor& numbers) {
  Strings names;
  for (const at::Tensor& number : numbers.flatten().unbind()) names.push_back(c10::str("n", number.item<int64_t>()));
  return names;
}

TensorDict numbered(const at::Tensor& ids) {
  return {{{"id", ids},
           {"name", Texts(spelled(ids))},
           {"next", TensorDict({{"id", ids + 1},
                                {"name", Texts(spelled(ids + 1))},
                                {"reward", at::ones(ids.sizes())},
                                {"done", at::zeros(ids.sizes(), at::kBool)},
                                {"terminated", at::zeros(ids.sizes(), at::kBool)}},
                               ids.sizes())}},
          ids.sizes()};
}

bool names_fit(const TensorDict& rows) {
  return rows.get_texts("name") == spelled(rows.get("id")) &&
         rows.get_texts({"next", "name"}) == spelled(rows.get({"next", "id"}));
}

/// Scales `y` by the length of the first name, and writes texts of its own.
class ByLength : public TensorDictModule {
 public:
  ByLength() : TensorDictModule({"y", "name"}, {"scaled", "said"}) {}

 private:
  void compute(TensorDict& td) override {
    const Strings names = td.get_texts("name");
    td.set("scaled", td.get("y") * std::ssize(names[0])).set("said", Texts(names));
  }
};

ModulePtr small_mlp() {
  at::manual_seed(0);
  return std::make_shared<Mlp>("x", "y", MlpOptions{.in_features = 2, .hidden = {4}, .out_features = 1});
}

}  // namespace

TEST_CASE("a fast module leaves texts alone, or reads and writes them as it would eagerly") {
  const auto model = std::make_shared<SequentialTensorDict>(small_mlp(), std::make_shared<ByLength>());
  const auto fast = accelerate(model);
  for (int call = 1; call < 6; ++call) {
    const TensorDict rows({{"x", at::rand({3, 2})}, {"name", Texts(std::string(call, 'a'))}}, {3});
    CHECK(allclose(fast->forward(rows.copy()), model->forward(rows.copy()), 1e-4, 1e-5));
    CHECK(fast->backward(rows.copy(), "scaled").get_texts("said") == rows.get_texts("name"));
  }
  const TensorDict forest({{"x", at::ones({2, 2})}, {"parent", at::tensor({-1L, 0L})}, {"name", Texts("a")}}, {2});
  CHECK(FoldUp(small_mlp()).forward(forest.copy()).get_texts("name") == Strings{"a", "a"});
  CHECK(compile(*small_mlp(), forest)->forward(forest.copy()).contains("name"));
  CHECK_ERROR(TypeError, "reads the texts \"name\"", compile(*model, forest));
}

TEST_CASE("rows with texts train as they do without") {
  at::manual_seed(1);
  const TensorDict rows({{"x", at::rand({40, 2})}, {"goal", at::rand({40, 1})}}, {40});
  const auto trained = [](const TensorDict& data) {
    const ModulePtr model = small_mlp();
    Trainer(model, std::make_shared<MseLoss>("y", "goal"), make_data(data), {.steps = 5, .batch_size = 8}).run();
    return state_dict(*model);
  };
  CHECK(equal(trained(rows.copy().set("name", Texts(spelled(at::arange(40))))), trained(rows)));
}

TEST_CASE("a replay buffer keeps each row's texts, through n steps, a rewind and a checkpoint") {
  const rl::ReplayOptions options{.capacity = 10, .gamma = 0.9, .n_step = 2};
  rl::ReplayBuffer buffer(options);
  buffer.extend(numbered(at::arange(14).view({2, 7})));
  CHECK((names_fit(buffer.sample(50)) && names_fit(buffer.sample_slices(4, 3))));
  const TensorDict before = buffer.rows().clone();
  buffer.mark();
  for (int time = 0; time < 3; ++time) buffer.extend(numbered(at::arange(6).view({2, 3}) + 100 + time));
  CHECK(names_fit(buffer.rows()));
  buffer.rewind();
  CHECK(equal(buffer.rows(), before));

  CHECK_ERROR(Error, "texts differ", buffer.extend(numbered(at::arange(2).view({2, 1})).exclude({"name"})));
  const TempDir dir;
  save(buffer.state(), dir / "state.safetensors");
  rl::ReplayBuffer again(options);
  again.load_state(load(dir / "state.safetensors"));
  CHECK(equal(again.rows(), before));
}

TEST_CASE("the texts of a stored tensordict or tree reach its predictions") {
  const TempDir dir;
  const std::string config = write_classifier(dir);
  const TensorDict rows = load(dir / "rows.safetensors").clone().set("name", Texts(spelled(at::arange(400))));
  REQUIRE(cli({"train", config, "--out", dir / "plain"}).status == 0);
  save(rows, dir / "rows.safetensors");
  REQUIRE(cli({"train", config, "--out", dir / "run"}).status == 0);
  CHECK(equal(read_model(dir / "run"), read_model(dir / "plain")));

  REQUIRE(cli({"run", dir / "run", "--input", dir / "rows.safetensors", "--output", dir / "out"}).status == 0);
  CHECK(load(dir / "out").get_texts("name") == rows.get_texts("name"));

  Tree tree(rows.index({0}).set("name", Texts("=1+1, \"x\"")), 4);
  tree.add_children(tree.root().id(), at::arange(2), rows.index({at::indexing::Slice(1, 3)}));
  save(tree, dir / "tree.safetensors");
  REQUIRE(cli({"run", dir / "run", "--input", dir / "tree.safetensors", "--output", dir / "out.csv"}).status == 0);
  CHECK_THAT(read_text(dir / "out.csv"), Catch::Matchers::ContainsSubstring(",0,\"'=1+1, \"\"x\"\"\"\n"));
}

TEST_CASE("the columns that a model does not read reach its stored predictions as texts") {
  const TempDir dir;
  const auto table =
      dir.write("rows.csv", "id,x,device,line,y\n007,1,a,p,2\n\n008,NA,b,q,4\n009,3,\"c,d\",r,6\n010,4,e,s,8\n");
  const auto config = dir.write("fit.yaml", R"(
data: {type: table, path: rows.csv, columns: {x: [x], y: [y]}, missing: drop}
model: {type: linear, in_keys: [x], out_keys: [guess], out_features: 1}
loss: {type: mse, in_keys: [guess, y]}
train: {steps: 1})");
  REQUIRE(cli({"train", config, "--out", dir / "run"}).status == 0);
  REQUIRE(cli({"run", dir / "run", "--input", table, "--output", dir / "out"}).status == 0);
  const TensorDict out = load(dir / "out");
  CHECK(out.keys() == Keys{"guess", "line", "id", "device_", "line_", "y"});
  CHECK(out.get_texts("id") == Strings{"007", "009", "010"});
  CHECK(out.get_texts("device_") == Strings{"a", "c,d", "e"});
}

TEST_CASE("convert renames and ignores texts as it does tensors") {
  const TempDir dir;
  save(numbered(at::arange(3)), dir / "rows");
  REQUIRE(cli({"convert", dir / "rows", dir / "less", "--ignore", "next.name"}).status == 0);
  CHECK(load(dir / "less").get_texts("name") == Strings{"n0", "n1", "n2"});
  CHECK(!load(dir / "less").contains({"next", "name"}));
}

TEST_CASE("a module in a pipeline, and the state of an algorithm, may hold texts") {
  class Labeller : public TensorDictModule {
   public:
    Labeller() : TensorDictModule({"x"}, {"label"}) {}

   private:
    void compute(TensorDict& td) override { td.set("label", Texts("seen")); }
  };
  const TempDir dir;
  Registry registry = Registry::builtin();
  registry.add_module("labeller", [](const ModuleConfig& /*config*/) { return std::make_shared<Labeller>(); });
  const ModulePtr model =
      load_pipeline(dir.write("a.yaml", "inputs: {x: {shape: [2]}}\nmodel: {type: labeller}"), {}, registry);
  CHECK(model->forward(TensorDict({{"x", at::ones({1, 2})}}, {1})).get_texts("label") == Strings{"seen"});

  class Staged : public Algorithm {
   public:
    Staged() : Algorithm(small_mlp()) {}
    Metrics step(TrainStep& /*step*/) override { return {{"loss", 0}}; }
    TensorDict state() const override { return {{{"stage", Texts("easy")}}, {}}; }
    void load_state(const TensorDict& /*state*/) override {}
  };
  TrainOptions options{.steps = 1};
  options.out = dir / "run";
  Trainer(std::make_shared<Staged>(), options).run();
  CHECK(load(dir / "run" / "checkpoint.safetensors").get_texts("stage") == Strings{"easy"});
}

}  // namespace tensordict::testing::riding_texts_test
