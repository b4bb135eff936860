// Training on forests and running models over them: no batch cuts through a tree, and nothing held out is learnt.

#include <tensordict/core/tree.h>
#include <tensordict/models/config/document.h>
#include <tensordict/models/data/all_rows.h>
#include <tensordict/models/modules.h>
#include <tensordict/models/recipe.h>
#include <tensordict/models/tree_predictions.h>
#include <tensordict/nn/fold.h>
#include <tensordict/nn/make_module.h>
#include <tensordict/nn/sequential.h>
#include <tensordict/nn/state.h>

#include <ATen/CPUGeneratorImpl.h>
#include <catch2/catch_approx.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "support/errors.h"
#include "tools/training.h"

namespace tensordict::testing::forest_runs_test {
namespace {

/// A weight times the sum of `x` over each node's subtree.
class SubtreeSum : public TensorDictModule {
 public:
  SubtreeSum() : TensorDictModule({"x"}, {"sum"}, {Key{"children", "sum"}}) {}

 private:
  void compute(TensorDict& td) override {
    td.set("sum", weight_ * td.get("x") + td.get(optional_keys()[0], at::zeros({})));
  }
  at::Tensor weight_ = register_parameter("weight", at::ones({}));
};

/// Chains of 1 to 12 nodes with `x` = 1, in shuffled rows. Only those with an odd `size` below them are labelled.
TensorDict shuffled_chains() {
  std::vector<TensorDict> chains;
  for (int64_t length = 1; length <= 12; ++length) {
    chains.push_back(
        TensorDict({{"parent", at::arange(-1, length - 1)}, {"size", at::arange(length, 0, -1)}}, {length}));
  }
  const TensorDict ordered = cat_forests(chains);
  const at::Tensor order = at::randperm(ordered.size(0), at::detail::createCPUGenerator(0), at::kLong);
  TensorDict forest = ordered.index({order});
  const at::Tensor parent = forest.get("parent"), size = forest.get("size"), is_odd = size.remainder(2) == 1;
  return forest.set("parent", at::where(parent < 0, -1, order.argsort().take(parent.clamp_min(0))))
      .set("x", at::ones({forest.size(0)}))
      .set("labelled", is_odd)
      .set("y", at::where(is_odd, 3.0 * size, NAN));
}

struct BushyTree {
  explicit BushyTree(const std::string& sample) : sample(sample) {
    at::manual_seed(0);
    std::vector<NodeId> ids{tree.root().id()};
    for (int64_t n = 1; n < 5000; ++n) ids.push_back(tree.add_child(ids[(n - 1) / 3], n, fields()));
    save(tree, dir / "tree.safetensors");
  }
  static TensorDict fields() { return TensorDict({{"op", at::randint(5, {}, at::kLong)}, {"y", at::randn({1})}}, {}); }

  std::string config() const {
    return dir.write("tree.yaml", c10::str("data: {type: tree, sample: ", sample, ", path: tree.safetensors}\nmodel: ",
                                           sample == "ancestors" ? kAttention : kFold, R"(
loss: {type: mse, in_keys: [guess, y]}
train: {steps: 3, batch_size: 8, threads: 1})"));
  }

  static constexpr const char* kAttention =
      "{type: transformer, attend: ancestors, in_keys: [op], out_keys: [guess], width: 8, decoder_layers: 1, "
      "out_features: 1, init_std: 0.3}";
  static constexpr const char* kFold = R"({type: sequential, modules: [
    {type: embedding, in_keys: [op], out_keys: [x], embedding_dim: 4},
    {type: tree_lstm, in_keys: [x], out_keys: [guess], hidden_size: 1}]})";

  std::string sample;
  TempDir dir;
  Tree tree{fields(), 5000};
};

TEST_CASE("The loss on a forest is the mean over its labelled nodes, however the batches are cut") {
  const TensorDict forest = shuffled_chains();
  const auto trainer = [&](double validation, int64_t batch_size, int64_t accumulate) {
    return Trainer(std::make_shared<FoldUp>(std::make_shared<SubtreeSum>()), std::make_shared<MseLoss>("sum", "y"),
                   make_forest_data(forest, {.validation = validation}),
                   {.batch_size = batch_size, .accumulate = accumulate});
  };
  const auto expected = (2.0 * forest.get("size").index({forest.get("labelled")})).square().mean().item<double>();
  for (const int64_t size : {1, 5, 64}) CHECK(trainer(1, size, 1).evaluate().at("val_loss") == Catch::Approx(expected));
  CHECK(make_forest_data(forest, {.validation = 0.25})->validation_size() == 3);

  const Metrics whole = trainer(0, 6, 1).step(), in_parts = trainer(0, 2, 3).step();
  CHECK(in_parts.at("loss") == Catch::Approx(whole.at("loss")));
  CHECK(in_parts.at("grad_norm") == Catch::Approx(whole.at("grad_norm")));
}

TEST_CASE("A model of forests predicts for each node in its row, and is never given single rows") {
  const TensorDict forest = shuffled_chains();
  const auto fold = std::make_shared<FoldUp>(std::make_shared<SubtreeSum>());
  const Model model{fold, {{"x", {}}, {"parent", {.dtype = at::kLong}}}};
  for (const int64_t size : {1, 5})
    CHECK(predict(model, forest, {.batch_size = size}).get("sum").equal(forest.get("size").to(at::kFloat)));
  CHECK_ERROR(ConfigError, "the model reads forests",
              Trainer(fold, std::make_shared<MseLoss>("sum", "y"), make_data(forest), {}));
  CHECK_ERROR(ConfigError, "no labelled node", make_forest_data(forest.copy().set("labelled", forest.get("x") < 0)));
  CHECK_ERROR(TreeError, "row", make_forest_data(TensorDict({{"parent", at::tensor({1, 0}, at::kLong)}}, {2})));
}

TEST_CASE("A stored forest trains, and balanced classes count only its labelled nodes") {
  const TempDir dir;
  TensorDict forest = shuffled_chains().exclude({"y"});
  save(forest.set("label", (forest.get("size") == 1).to(at::kLong)), dir / "forest.safetensors");
  const std::string config = dir.write("forest.yaml", R"(
data: {type: forest, path: forest.safetensors, validation: 0}
model: {type: transformer, attend: ancestors, in_keys: [size], width: 8, decoder_layers: 1, out_features: 2}
loss: {type: cross_entropy, in_keys: [logits, label], class_weights: balanced}
train: {steps: 1, batch_size: 4, threads: 1})");
  REQUIRE(cli({"train", config, "--out", dir / "run"}).err.empty());
  const TensorDict saved = load(dir / "run/checkpoint.safetensors");
  CHECK(saved.get({"loss", "counts"}).equal(at::tensor({30.0, 12.0}, at::kDouble)));
  check_refused(cli({"train", config, "data.type=tensordict", "--out", dir / "rows"}), "the model reads forests");
}

TEST_CASE("Single rows whose entries are named as a forest's are scored and predicted one by one") {
  const TempDir dir;
  const at::Tensor parent = at::arange(40) % 4;
  save(TensorDict({{"parent", parent}, {"labelled", parent == 0}, {"label", parent % 2}}, {40}),
       dir / "rows.safetensors");
  const std::string config = dir.write("rows.yaml", R"(
data: {type: tensordict, path: rows.safetensors, validation: 0.5, accuracy: [logits, label]}
model: {type: embedding, in_keys: [parent], out_keys: [logits], embedding_dim: 2}
loss: {type: cross_entropy, in_keys: [logits, label]}
optimizer: {lr: 0.5}
train: {steps: 30, batch_size: 16, threads: 1})");
  REQUIRE(cli({"train", config, "--out", dir / "run"}).err.empty());
  CHECK(read_summary(dir / "run")["accuracy"] == 1.0);
  const TensorDict outputs = predict(open_model(dir / "run"), load(dir / "rows.safetensors"));
  CHECK(outputs.get("logits").argmax(1).equal(parent % 2));
}

TEST_CASE("Training tells of a step that stays eager, but not of one that has kernels of its own") {
  const auto reading =
      make_module([](const at::Tensor& size) { return size * (size + 0).min().item<int64_t>(); }, {"size"}, {"tokens"});
  const auto attention = std::make_shared<Transformer>(TransformerOptions{
      .width = 8, .decoder_layers = 1, .out_features = 13, .attend = TransformerOptions::Attend::Ancestors});
  std::string told;
  TrainOptions options{.batch_size = 4};
  options.warn = [&](const std::string& news) { told += news; };
  Trainer trainer(std::make_shared<SequentialTensorDict>(reading, attention),
                  std::make_shared<CrossEntropyLoss>("logits", "size"), make_forest_data(shuffled_chains()), options);
  for (int step = 0; step < 3; ++step) trainer.step();
  CHECK_THAT(told, Catch::Matchers::ContainsSubstring("step \"model.0\" (Function): runs eagerly"));
  CHECK_THAT(told, !Catch::Matchers::ContainsSubstring("Transformer"));
}

TEST_CASE("All trees of a program's own source are scored whole") {
  struct Chains : FiniteSource {
    Specs specs() const override { return inner->specs(); }
    TensorDict sample(int64_t size, at::Generator& generator) override { return inner->sample(size, generator); }
    int64_t training_size() const override { return 5; }
    TensorDict training(int64_t start, int64_t count) override { return inner->validation(start, count); }
    int64_t validation_size() const override { return 7; }
    TensorDict validation(int64_t start, int64_t count) override { return inner->validation(5 + start, count); }

    std::shared_ptr<DataSource> inner = make_forest_data(shuffled_chains(), {.validation = 1});
  };
  Registry registry;
  registry.add_data("chains", [](const Config&) { return std::make_shared<Chains>(); });
  const auto all = detail::open_source({detail::parse_config("type: chains", "the test"), true}, registry);
  CHECK(all->validation(0, 12).get("parent").equal(Chains().inner->validation(0, 12).get("parent")));
}

TEST_CASE("No held-out node of a tree is in a training forest, and each counts once in an evaluation") {
  const std::string sample = GENERATE("subtrees", "ancestors");
  const bool is_game = GENERATE(false, true);
  CAPTURE(sample, is_game);
  const BushyTree files(sample);
  const std::string origin =
      is_game ? "game: {rows: 2, columns: 3}" : "path: " + (files.dir / "tree.safetensors").string();
  const auto data = Registry::builtin().make<DataSource>(
      {detail::parse_config(c10::str("type: tree\nsample: ", sample, "\n", origin), "the test")});
  // In a game, all nodes with the same board are one position.
  const auto identities = [&](const TensorDict& nodes) {
    if (!is_game) return nodes.get("id");
    const at::Tensor board = nodes.get("board").flatten(1).to(at::kLong);
    return (board * at::pow(2, at::arange(board.size(1)))).sum(1);
  };
  std::vector<TensorDict> scored;
  for (int64_t start = 0; start < data->validation_size(); start += 7) {
    const TensorDict batch = data->validation(start, std::min<int64_t>(7, data->validation_size() - start));
    scored.push_back(batch.index({batch.get("labelled")}));
  }
  const TensorDict held_out = cat(scored);
  CHECK(std::get<0>(at::_unique(held_out.get("id"))).numel() == held_out.size(0));
  if (!is_game) CHECK(held_out.size(0) == Catch::Approx(500).margin(32));
  at::Generator generator = at::detail::createCPUGenerator(0);
  const TensorDict batch = data->sample(20'000, generator);
  CHECK(batch.get("labelled").all().item<bool>());
  CHECK(!at::isin(identities(batch), identities(held_out)).any().item<bool>());
}

TEST_CASE("Forests of a saved tree train in micro-batches as in one, and the run predicts for each node") {
  const BushyTree files(GENERATE("subtrees", "ancestors"));
  const TempDir& dir = files.dir;
  REQUIRE(cli({"train", files.config(), "--out", dir / "whole"}).err.empty());
  REQUIRE(
      cli({"train", files.config(), "train.batch_size=2", "train.accumulate=4", "--out", dir / "parts"}).err.empty());
  for (const char* measure : {"loss", "grad_norm"}) {
    CHECK(read_metrics(dir / "parts")[0][measure] ==
          Catch::Approx(read_metrics(dir / "whole")[0][measure].get<double>()));
  }
  REQUIRE(cli({"run", dir / "whole", "--input", dir / "tree.safetensors", "--output", dir / "out.safetensors"})
              .err.empty());
  const TensorDict found = load(dir / "out.safetensors");
  const TensorDict expected =
      load_pipeline(dir / "whole")->forward(files.tree.gather_subtrees(files.tree.nodes().slice(0, 0, 1)));
  CHECK(found.get("node").equal(expected.get("id")));
  CHECK(found.get("guess").allclose(expected.get("guess"), 1e-4, 1e-5));
  CHECK(cli({"profile", dir / "whole", "--batch-sizes", "2", "--repeats", "3"}).err.empty());
}

}  // namespace
}  // namespace tensordict::testing::forest_runs_test
