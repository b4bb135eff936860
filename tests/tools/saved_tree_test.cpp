// Training on a saved tree, and running and scoring a model over one.

#include <tensordict/core/ops.h>
#include <tensordict/core/tree.h>
#include <tensordict/models/recipe.h>
#include <tensordict/nn/make_module.h>

#include <catch2/catch_approx.hpp>

#include "support/errors.h"
#include "tools/training.h"

namespace tensordict::testing::saved_tree_test {

using Strings = std::vector<std::string>;
namespace fs = std::filesystem;

namespace {

/// `bush` nodes with four children each, and below the last one a chain.
Tree make_tree(int64_t bush, int64_t chain) {
  at::manual_seed(bush);
  const auto fields = [] { return TensorDict({{"op", at::randint(5, {}, at::kLong)}, {"y", at::randn({1})}}, {}); };
  Tree tree(fields(), bush + chain);
  std::vector<NodeId> ids{tree.root().id()};
  for (int64_t n = 1; n < bush + chain; ++n)
    ids.push_back(tree.add_child(ids[n < bush ? (n - 1) / 4 : n - 1], n, fields()));
  return tree;
}

struct SavedTree {
  SavedTree() { save(tree, dir / "tree.safetensors"); }

  void train(const Strings& overrides) const {
    Strings command{"train", config, "--out", dir / "run"};
    command.insert(command.end(), overrides.begin(), overrides.end());
    REQUIRE(cli(command).err.empty());
  }

  /// The trained model on the `op` of these nodes, without padding.
  at::Tensor alone(const Tree& from, const Key& list, const std::vector<NodeId>& ids) const {
    const at::Tensor ops = from.gather(at::tensor(ids, at::kLong)).get("op").unsqueeze(0);
    const TensorDict row({{list / "op", ops}, {"mask", at::ones_like(ops, at::kBool)}}, {1});
    return load_pipeline(dir / "run")->forward(row).get("guess")[0].detach();
  }

  TempDir dir;
  Tree tree = make_tree(300, 60);
  std::string config = dir.write("tree.yaml", R"(
data: {type: tree, path: tree.safetensors, sample: paths}
model: {type: transformer, in_keys: [path.op, mask], out_keys: [guess], width: 8, heads: 1, encoder_layers: 1,
        decoder_layers: 0, pool: mean, out_features: 1, init_std: 0.5}
loss: {type: mse, in_keys: [guess, y]}
train: {steps: 5, batch_size: 128, threads: 1}
)");
};

}  // namespace

TEST_CASE_METHOD(SavedTree, "one long chain leaves a tree's batches under 15% padding, and the loss as it was") {
  double real = 0;
  double all = 0;
  Registry registry = Registry::builtin();
  registry.add_module("count", [&](const ModuleConfig& section) {
    const auto count = [&](const at::Tensor& mask) {
      real += mask.sum().item<double>();
      all += static_cast<double>(mask.numel());
      return mask.sum(-1);
    };
    return make_module(count, section.in_keys(), {"length"});
  });
  const auto run = [&](const std::string& by_length) {
    const Strings overrides{"train.metrics=[{type: count, in_keys: [mask]}]", "data.by_length=" + by_length};
    Trainer trainer = Recipe(config, {.overrides = overrides}, registry).trainer({});
    real = all = 0;
    for (int step = 0; step < 3; ++step) trainer.step();
    const double loss = trainer.step().at("loss");
    return std::pair(1 - real / all, loss);
  };
  const auto [padding_before, expected] = run("false");
  const auto [padding, loss] = run("null");
  CAPTURE(padding_before, padding);
  CHECK(padding_before > 0.61);
  CHECK(padding < 0.15);
  CHECK(loss == Catch::Approx(expected).epsilon(1e-4));
}

TEST_CASE_METHOD(SavedTree, "run and eval cover every node of another tree, by the last nodes of its path") {
  train({"data.max_path=6"});
  const Tree other = make_tree(10, 20);
  save(other, dir / "other.safetensors");
  REQUIRE(cli({"run", dir / "run", "--input", dir / "other.safetensors", "--output", dir / "out", "--batch-size", "7"})
              .err.empty());
  const TensorDict output = load(dir / "out");
  REQUIRE(output.get("node").equal(other.nodes()));
  for (int64_t row = 0; row < other.size(); ++row) {
    std::vector<NodeId> path;
    for (NodeId id = other.nodes()[row].item<int64_t>(); id != kNoNode && path.size() < 6; id = other.parent(id)) {
      path.insert(path.begin(), id);
    }
    CHECK(output.get("guess")[row].allclose(alone(other, "path", path), 0, 1e-4));
  }
  const auto scores = nlohmann::json::parse(
      cli({"eval", dir / "run", "data.path=" + (dir / "other.safetensors").string(), "--json"}).out);
  CHECK(scores["rows"] == 30);
  CHECK(scores["val_loss"].get<double>() ==
        Catch::Approx(at::mse_loss(output.get("guess"), other.gather(other.nodes()).get("y")).item<double>())
            .epsilon(1e-4));
  CHECK(cli({"check", config, "data.sample=nodes", "data.max_path=2"}).status == 2);
}

TEST_CASE_METHOD(SavedTree, "a model of children runs on leaves too") {
  train({"data.sample=children", "model.in_keys=[children.op, mask]"});
  REQUIRE(cli({"run", dir / "run", "--input", dir / "tree.safetensors", "--output", dir / "out"}).err.empty());
  const at::Tensor guesses = load(dir / "out").get("guess");
  REQUIRE(guesses.size(0) == tree.size());
  CHECK(guesses.isfinite().all().item<bool>());
  std::vector<NodeId> children;
  for (int64_t label = 1; label <= 4; ++label) children.push_back(tree.find_child(tree.root().id(), label));
  CHECK(guesses[0].allclose(alone(tree, "children", children), 0, 1e-4));
}

}  // namespace tensordict::testing::saved_tree_test
