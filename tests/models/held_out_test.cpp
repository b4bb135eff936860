// Which rows are held out, and how a run knows its data.

#include <tensordict/models/config/document.h>
#include <tensordict/models/runs.h>

#include <ATen/CPUGeneratorImpl.h>
#include <catch2/catch_approx.hpp>

#include <set>

#include "models/data_kinds.h"
#include "models/training.h"

namespace tensordict::testing::held_out_test {

using Catch::Approx;
namespace fs = std::filesystem;

namespace {

std::shared_ptr<DataSource> open_data(const TempDir& dir, const std::string& fields) {
  return Registry::builtin().make<DataSource>({tensordict::detail::parse_config("{" + fields + "}", dir / "c.yaml")});
}

TensorDict held_out(DataSource& data) { return data.validation(0, data.validation_size()); }

std::multiset<int64_t> numbers_in(const at::Tensor& values) {
  const at::Tensor flat = values.to(at::kLong).contiguous();
  return {flat.data_ptr<int64_t>(), flat.data_ptr<int64_t>() + flat.numel()};
}

/// Holds out its last rows, and tells nothing else of itself.
template <class Base>
class OwnSource : public Base {
 public:
  OwnSource(TensorDict rows, double share)
      : rows_(std::move(rows)), kept_(std::llround((1 - share) * static_cast<double>(rows_.size(0)))) {}
  Specs specs() const override { return {{"x", {{3}}}, {"y", {{1}}}}; }
  TensorDict sample(int64_t count, at::Generator& generator) override {
    return rows_.index({at::randint(kept_, {count}, generator, at::kLong)});
  }
  int64_t validation_size() const override { return rows_.size(0) - kept_; }
  TensorDict validation(int64_t start, int64_t count) override { return part(kept_ + start, count); }

 protected:
  TensorDict part(int64_t start, int64_t count) const { return rows_.index({at::arange(start, start + count)}); }
  int64_t kept() const { return kept_; }

 private:
  TensorDict rows_;
  int64_t kept_;
};

class ListedSource : public OwnSource<FiniteSource> {
 public:
  using OwnSource::OwnSource;
  int64_t training_size() const override { return kept(); }
  TensorDict training(int64_t start, int64_t count) override { return part(start, count); }
};

struct OwnData : Regression {
  OwnData() {
    save(rows, dir / "train.safetensors");
    save(fresh, dir / "test.safetensors");
    const auto read = [](const Config& config) {
      return load(config.get<fs::path>(config.has("file") ? "file" : "path"));
    };
    registry.add_data("made", [=](const Config& config) { return make_data(read(config)); })
        .add_data("listed", [=](const Config& config) { return std::make_shared<ListedSource>(read(config), 0.1); })
        .add_data("shared",
                  [=](const Config& config) {
                    return std::make_shared<OwnSource<DataSource>>(read(config), config.get("validation", 0.1));
                  })
        .add_data("closed",
                  [=](const Config& config) { return std::make_shared<OwnSource<DataSource>>(read(config), 0.1); });
  }

  Trainer start(const std::string& type, const std::string& field = "path") const {
    const auto config = dir.write("c.yaml", "data: {type: " + type + ", " + field + R"(: train.safetensors}
model: {type: linear, in_keys: [x], out_keys: [guess], out_features: 1}
loss: {type: mse, in_keys: [guess, y]}
train: {steps: 5, batch_size: 16})");
    return Recipe(config, {}, registry).trainer({.out = dir / (type + field), .resume = true});
  }

  TensorDict fresh{{{"x", at::randn({50, 3})}, {"y", at::randn({50, 1})}}, {50}};
  Registry registry = Registry::builtin();
};

}  // namespace

TEST_CASE("no held-out row is ever a training target, in any type of data") {
  for (unsigned seed = 0; seed < 4; ++seed) {
    const TempDir dir;
    for (const DataKind& kind : data_kinds(dir, seed)) {
      CAPTURE(seed, kind.data);
      const auto data = open_data(dir, c10::str(kind.data, ", validation: ", 0.1 + 0.05 * seed));
      at::Generator generator = at::detail::createCPUGenerator(seed);
      const TensorDict trained = data->sample(3000, generator);
      // A row is judged at its own node, which is the first target, and where it has children also at those.
      const TensorDict judged = held_out(*data);
      std::multiset<int64_t> held = numbers_in(judged.get(kind.targets[0]));
      if (kind.targets.back()[0] != "path") held.merge(numbers_in(judged.get(kind.targets.back())));
      held.erase(0);
      REQUIRE(held.size() >= 5);
      for (const Key& key : kind.targets) {
        CHECK(std::ranges::none_of(numbers_in(trained.get(key)), [&](int64_t n) { return held.contains(n); }));
      }
    }
  }
}

TEST_CASE("each class of rows that are sorted by their label gives its share of the held-out rows") {
  const TempDir dir;
  std::string table = "x,label\n";
  const at::Tensor labels = at::tensor({2, 0, 1}, at::kLong).repeat_interleave(100);
  for (int64_t row = 0; row < 300; ++row) table += c10::str(row, ",", labels[row].item<int64_t>(), "\n");
  dir.write("t.csv", table);
  const TensorDict rows({{"x", at::arange(300)}, {"label", labels}}, {300});
  save(rows, dir / "rows.safetensors");
  const std::string of_table = "type: table, path: t.csv, columns: {x: x, label: label}";
  const std::string stored = "type: tensordict, path: rows.safetensors";
  for (const auto& data : {open_data(dir, of_table), open_data(dir, stored), make_data(rows)}) {
    CHECK(held_out(*data).get("label").bincount().equal(at::full({3}, 10, at::kLong)));
  }
  const auto chosen = [&](const std::string& fields) { return held_out(*open_data(dir, fields)).get("x"); };
  for (const std::string& fields : {of_table, stored}) {
    CHECK(chosen(fields).equal(chosen(fields + ", split: auto, seed: 0")));
    CHECK_FALSE(chosen(fields).equal(chosen(fields + ", seed: 1")));
    CHECK(chosen(fields + ", split: last").equal(at::arange(270, 300)));
  }
  CHECK_ERROR(ConfigError, "windows overlap", open_data(dir, of_table + ", windows: {x: [-1, 0]}, split: random"));

  // Labels may be one-hot or amounts; the end of a series is held out as it is.
  const auto first_held = [](const TensorDict& all) { return held_out(*make_data(all)).get("x")[0].item<int64_t>(); };
  CHECK(first_held(rows.copy().set("label", at::one_hot(labels).to(at::kFloat))) < 10);
  CHECK(first_held(rows.copy().set("label", at::linspace(5, 1, 300))) < 10);
  CHECK(first_held(rows.copy().set({"next", "done"}, labels > 1)) == 270);
  CHECK(first_held(rows.reshape({3, 100})) == 270);
}

TEST_CASE_METHOD(OwnData, "eval scores every row of another file, for a program's own source too") {
  for (const auto& [type, field] : std::vector<std::pair<std::string, std::string>>{
           {"made", "path"}, {"listed", "path"}, {"shared", "path"}, {"listed", "file"}}) {
    CAPTURE(type, field);
    Trainer run = start(type, field);
    const double own = run.run().at("val_loss");
    const auto scores = [&](const fs::path& file) {
      return Recipe(dir / (type + field), {.overrides = {c10::str("data.", field, "=", file.string())}}, registry)
          .evaluate();
    };
    const Metrics all = scores(dir / "test.safetensors");
    CHECK(all.at("rows") == 50);
    CHECK(all.at("val_loss") ==
          Approx(at::mse_loss(run.model()->forward(fresh.copy()).get("guess"), fresh.get("y")).item<double>()));
    fs::copy(dir / "train.safetensors", dir / "moved.safetensors", fs::copy_options::overwrite_existing);
    CHECK(scores(dir / "moved.safetensors").at("val_loss") == own);
  }
  start("closed").run();
  CHECK_ERROR(ConfigError, "FiniteSource",
              Recipe(dir / "closedpath", {.overrides = {"data.path=" + (dir / "test.safetensors").string()}}, registry)
                  .evaluate());
}

TEST_CASE_METHOD(OwnData, "a source without a fingerprint is known by its file or its rows") {
  const TrainOptions options{.steps = 5, .out = dir / "run", .resume = true};
  const auto listed = [&] { return Trainer(make_model(), loss, std::make_shared<ListedSource>(rows, 0.1), options); };
  listed().run(until(2));
  start("closed").run(until(2));
  CHECK(listed().steps_done() == 2);
  CHECK(start("closed").steps_done() == 2);
  rows.get("y")[7] += 1;
  save(rows, dir / "train.safetensors");
  CHECK_ERROR(ConfigError, "not what the run was trained on", listed());
  CHECK_ERROR(ConfigError, "not what the run was trained on", start("closed"));
}

TEST_CASE_METHOD(Regression, "a run is not resumed on large data of which any part has changed") {
  rows.set("bulk", at::zeros({100, 84'000}));
  const TrainOptions options{.steps = 5, .batch_size = 1, .out = dir / "run", .resume = true};
  trainer(options).run(until(2));
  std::mt19937 random(0);
  for (int time = 0; time < 8; ++time) {
    const at::Tensor one = rows.get("bulk").view({-1})[static_cast<int64_t>(random() % 8'400'000)];
    one.fill_(1);
    CHECK_ERROR(ConfigError, "not what the run was trained on", trainer(options));
    one.fill_(0);
  }
  CHECK(trainer(options).steps_done() == 2);
}

TEST_CASE("a change of any node changes the fingerprint of a large tree") {
  const TempDir dir;
  std::mt19937 random(0);
  Tree tree = random_tree(3000, 3000, random);
  std::set<std::string> seen;
  for (int64_t place = 0; place < 4; ++place) {
    tree.node(tree.nodes()[place].item<int64_t>()).get("n").zero_();
    save(tree, dir / "tree.safetensors");
    CHECK(seen.insert(open_data(dir, "type: tree, path: tree.safetensors")->fingerprint()).second);
  }
}

TEST_CASE("runs that held out the last rows or single nodes keep those, to be scored, resumed or started from") {
  const TempDir dir;
  fs::copy("tests/fixtures/earlier_splits", dir.path(), fs::copy_options::recursive);
  for (const std::string name : {"table", "rows", "tree"}) {
    INFO(name);
    const fs::path run = dir / name;
    const OpenOptions moved{.overrides = {"data.path=" + run.string() + (name == "table" ? ".csv" : ".safetensors")}};
    // The log is that of four steps more than the checkpoint has.
    const History then = read_run(run).history;
    const double scored = then.at("val_loss").front().value;
    CHECK(Recipe(run, moved).evaluate().at("val_loss") == Approx(scored));
    CHECK(Recipe(run, {.overrides = moved.overrides, .weights = run}).trainer({}).evaluate().at("val_loss") ==
          Approx(scored));
    const Metrics now = Recipe(run, moved).trainer({.out = run, .extend = 4}).run();
    CHECK(now.at("loss") == Approx(then.at("loss").back().value).epsilon(1e-4));
    CHECK(now.at("val_loss") == Approx(then.at("val_loss").back().value).epsilon(1e-4));
    CHECK(Recipe(run, moved).evaluate().at("val_loss") == now.at("val_loss"));
  }
}

}  // namespace tensordict::testing::held_out_test
