#include <tensordict/models/config/document.h>
#include <tensordict/models/data/sources.h>
#include <tensordict/models/data/tokenizer/normalize.h>
#include <tensordict/models/modules.h>
#include <tensordict/models/predictions.h>
#include <tensordict/models/recipe.h>
#include <tensordict/models/standardize.h>
#include <tensordict/nn/state.h>

#include <ATen/CPUGeneratorImpl.h>
#include <catch2/catch_approx.hpp>

#include <unistd.h>

#include "support/errors.h"
#include "tools/training.h"

namespace tensordict::testing::table_test {

using Catch::Approx;
using Catch::Matchers::ContainsSubstring;
namespace fs = std::filesystem;

namespace {

using Strings = std::vector<std::string>;

struct Opened {
  std::shared_ptr<FiniteSource> source;
  Strings warnings;

  TensorDict training() const { return source->training(0, source->training_size()); }
  TensorDict held_out() const { return source->validation(0, source->validation_size()); }
};

Opened open_table(std::string_view bytes, const std::string& fields) {
  const TempDir dir;
  dir.write("t.csv", bytes);
  Opened opened;
  DataConfig config{tensordict::detail::parse_config("{path: t.csv, " + fields + "}", dir / "c.yaml")};
  config.warn = [&](const std::string& message) { opened.warnings.push_back(message); };
  opened.source = std::dynamic_pointer_cast<FiniteSource>(tensordict::detail::make_table_data(config));
  return opened;
}

TensorDict rows_in(std::string_view bytes, const std::string& more = "") {
  return open_table(bytes, "columns: {x: [température, b], y: kind}, validation: 0, " + more).training();
}

bool holds(const at::Tensor& tensor, const std::vector<double>& values) {
  return tensor.numel() == std::ssize(values) && tensor.flatten().to(at::kDouble).allclose(at::tensor(values));
}

Strings split(const std::string& text, char delimiter) {
  Strings parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, delimiter);) parts.push_back(part);
  return parts;
}

/// 500 readings near 101,325, of which every fiftieth is a fault with a lower pressure, and a config for them.
std::string write_readings(const TempDir& dir) {
  at::manual_seed(0);
  const at::Tensor noise = at::randn({500});
  std::string text = "pressure,fixed,site,status\n";
  for (int i = 0; i < 500; ++i) {
    const bool fault = i % 50 == 7;
    text += c10::str(std::to_string(101325 + 10 * noise[i].item<double>() - (fault ? 90 : 0)), ",0.1,",
                     i % 2 == 0 ? "south" : "north", ",", fault ? "fault" : "ok", "\n");
  }
  dir.write("readings.csv", text);
  return dir.write("readings.yaml", R"(
data:
  type: table
  path: readings.csv
  columns: {obs: [pressure, fixed], site: site, label: status}
  validation: 0.2
  accuracy: [logits, label]
model:
  type: sequential
  modules:
    - {type: standardize, name: scale, in_keys: [obs]}
    - {type: embedding, in_keys: [site], out_keys: [place], embedding_dim: 2}
    - {type: concat, in_keys: [obs, place], out_keys: [features]}
    - {type: linear, in_keys: [features], out_keys: [logits], out_features: 2}
loss: {type: cross_entropy, in_keys: [logits, label], class_weights: balanced}
optimizer: {lr: 0.05}
train: {steps: 80, batch_size: 64, threads: 1}
)");
}

std::string train_readings(const TempDir& dir, const std::string& override = "train.seed=0") {
  const CliResult result = cli({"train", write_readings(dir), override, "--out", dir / "run"});
  INFO(result.err);
  REQUIRE(result.status == 0);
  return dir / "run";
}

/// What a command logs.
std::string log_of(const TempDir& dir, const Strings& arguments) {
  const int kept = dup(STDERR_FILENO);
  std::FILE* const file = std::fopen((dir / "log").c_str(), "w");
  dup2(fileno(file), STDERR_FILENO);
  cli(arguments);
  dup2(kept, STDERR_FILENO);
  close(kept);
  std::fclose(file);
  return read_text(dir / "log");
}

}  // namespace

TEST_CASE("a table as people save it gives the clean file's rows") {
  for (const char* text : {
           "température,b,kind\n1.5,-2000,ok\n0.25,1234.5,bad\n",
           "\uFEFFtempérature;b;kind\r\n1,5;-2000;ok\r\n0,25;1234,5;bad\r\n",
           "température;b;kind\n1,5;-2.000;ok\n0,25;1.234,5;bad\n",
           "\"Readings\" of May\n,,\n\nTEMPÉRATURE, B , Kind\n1.5, -2e3, ok\n\n,,\n.25, \"1,234.5\", bad\n\n",
           "kind\tnote\tb\ttempérature\nok\tNA\t−2 000\t+1.5\nbad\t\"a\nb\"\t1234.5\t0.25",
           "sep=,\rtempérature,b,kind,\r\"1,5\",-2000,\"ok\",\r\"0,25\",\"1234,5\",bad,\r",
           "température,b,kind\n1.5,-2000,ok\nNA,1,ok\n2,,ok\n3,4,#n/a\n0.25,1234.5,bad\n",
       }) {
    INFO(text);
    const TensorDict rows = rows_in(text, "missing: drop");
    CHECK(holds(rows.get("x"), {1.5, -2000, 0.25, 1234.5}));
    CHECK(holds(rows.get("y"), {1, 0}));
  }
  if (tensordict::detail::can_normalize()) CHECK(holds(rows_in("tempe\u0301rature,b,kind\n1,2,a\n").get("x"), {1, 2}));
  CHECK(holds(rows_in("temp\xE9rature,b,kind\n1,2,a\n", "encoding: windows-1252").get("x"), {1, 2}));
}

TEST_CASE("a faulty or ambiguous table is refused with its line and the cause") {
  const std::string header = "température,b,kind\n";
  const std::string semicolons = "température;b;kind\n";
  CHECK_ERROR(IoError, ":3: the row has 2 cells, and the header on line 1 has 3", rows_in(header + "1,2,a\n1,2\n"));
  CHECK_ERROR(IoError, ":2: the row has 4 cells", rows_in(header + "1,5,2,a\n"));
  CHECK_ERROR(IoError, ":2: the header has no column \"kind\"; did you mean \"kinds\"",
              rows_in("Title\ntempérature,b,kinds\n1,2,a\n"));
  CHECK_ERROR(IoError, ":1: the header has 2 columns named \"b\"", rows_in("température,b,b,kind\n1,2,3,a\n"));
  CHECK_ERROR(IoError, ":4: column \"b\" of \"x\": the cell is missing", rows_in(header + "1,2,\"a\nb\"\n1,NA,a\n"));
  CHECK_ERROR(IoError, ":2: column \"b\" of \"x\": \"inf\" is not a number", rows_in(header + "1,inf,a\n"));
  CHECK_ERROR(IoError, "too large for float32", rows_in(header + "1,1e39,a\n"));
  CHECK_ERROR(IoError, ":3: column \"kind\" of \"y\": \"1O\" is not a number, unlike the cell on line 2",
              rows_in(header + "1,2,3\n1,2,1O\n"));
  CHECK_ERROR(IoError, ":2: a quote is never closed", rows_in(header + "1,2,\"a\n1,2,b\n"));
  CHECK_ERROR(IoError, "no rows under the header", rows_in(header));
  CHECK_ERROR(IoError, "no header", rows_in(" \n"));
  CHECK_ERROR(IoError, "\"1,234\" could be 1234 or 1.234; set data.decimal", rows_in(semicolons + "1,234;2;a\n"));
  CHECK_ERROR(IoError, "decimal comma, which line 2 has", rows_in(semicolons + "1,5;2;a\n1.5;2;a\n"));
  CHECK(holds(rows_in(semicolons + "1,234;2;a\n", "decimal: point").get("x"), {1234, 2}));
  CHECK(holds(rows_in(semicolons + "1,234;2;a\n1;0,5;a\n").get("x"), {1.234, 2, 1, 0.5}));
  CHECK(holds(rows_in(header + "1.234,2,a\n").get("x"), {1.234, 2}));
}

TEST_CASE("a table that is read in many blocks keeps every row and counts its lines") {
  std::string text = "température,note,b,kind\r\n";
  for (int i = 0; i < 50'000; ++i) text += std::to_string(i) + ",\"say \"\"é\"\",\r\nthen\",0.5,a\r\n";
  CHECK(rows_in(text).get("x").select(1, 0).equal(at::arange(50'000, at::kFloat)));
  CHECK_ERROR(IoError, ":100002: the row has 1 cell", rows_in(text + "1\n"));
  CHECK_ERROR(IoError, ":100002: the row is longer than 16 MiB", rows_in(text + '"' + std::string(17 << 20, 'a')));
}

TEST_CASE("numbers of any length are read as the C library reads them") {
  at::Generator generator = at::detail::createCPUGenerator(0);
  const auto random = [&] { return generator.get<at::CPUGeneratorImpl>()->random64(); };
  std::string text = "x\n0.5\n";
  std::vector<float> wanted{0.5};
  for (int i = 0; i < 2000; ++i) {
    std::string cell = std::to_string(random() >> (random() % 64));
    cell.insert(random() % (cell.size() + 1), ".").insert(0, i % 2 == 0 ? "-" : "");
    wanted.push_back(static_cast<float>(std::strtod(cell.c_str(), nullptr)));
    text += cell + "\n";
  }
  CHECK(open_table(text, "columns: {x: x}, validation: 0").training().get("x").equal(at::tensor(wanted)));
}

TEST_CASE("one column is a category, an integer with its classes, or a float") {
  const Opened table = open_table("a,b,c,d\nz,3,1,70\nm,0.0,2.5,9\n",
                                  "columns: {a: a, b: b, c: c, d: d, e: [b]}, categories: [D], validation: 0");
  CHECK((table.source->specs() == Specs{{"a", {{}, at::kLong, 2}},
                                        {"b", {{}, at::kLong, 4}},
                                        {"c", {{}, at::kFloat}},
                                        {"d", {{}, at::kLong, 2}},
                                        {"e", {{1}, at::kFloat}}}));
  CHECK(holds(table.training().get("c"), {1, 2.5}));
}

TEST_CASE("missing cells get the mean of the training rows alone") {
  const Opened table = open_table("a,b\n1,x\nNA,\n2,x\n900,x\n,x\n",
                                  "columns: {a: [a], b: b}, missing: mean, validation: 0.4, split: last");
  CHECK(holds(table.training().get("a"), {1, 1.5, 2}));
  CHECK(holds(table.training().get("b"), {1, 0, 1}));
  CHECK(holds(table.held_out().get("a"), {900, 1.5}));
  CHECK_THAT(table.warnings.at(0), ContainsSubstring("filled 2 missing cells of \"a\""));
}

TEST_CASE("no window crosses a group, the split or a dropped row") {
  std::string text = "site,t\n";
  for (int t = 0; t < 10; ++t) text += c10::str("a,", t == 2 ? "NA" : std::to_string(t), "\nb,", 100 + t, "\n");
  const std::string fields = "columns: {x: [t], y: t}, group: site, missing: drop, validation: 0.3, ";
  const Opened table = open_table(text, fields + "windows: {x: [-1, 0], y: [1, 1]}");
  CHECK(table.source->specs().at("x").shape == std::vector<int64_t>{2, 1});
  CHECK(holds(table.training().get("x"), {3, 4, 4, 5, 100, 101, 101, 102, 102, 103, 103, 104, 104, 105}));
  CHECK(holds(table.training().get("y"), {5, 6, 102, 103, 104, 105, 106}));
  CHECK(holds(table.held_out().get("x"), {7, 8, 107, 108}));
  at::Generator generator = at::detail::createCPUGenerator(0);
  CHECK(table.source->sample(200, generator).get("y").max().item<int64_t>() == 106);
  CHECK_ERROR(ConfigError, "0 to validate on", open_table(text, fields + "windows: {x: [-3, 0]}"));
}

TEST_CASE("a class that is only in the held-out rows of a sorted table is named with its line") {
  const std::string text = "a\nx\nx\nx\nx\nx\nx\ny\ny\n";
  CHECK_THAT(open_table(text, "columns: {a: a}, validation: 0.25, split: last").warnings.at(0),
             ContainsSubstring(":8: the category \"y\""));
  CHECK(open_table(text, "columns: {a: a}, validation: 0.25, group: a").warnings.empty());
}

TEST_CASE("standardize measures what reaches it of the training rows, wherever it stands") {
  at::manual_seed(0);
  const at::Tensor x = at::randn({20'000, 3}) * at::tensor({10.F, 1.F, 0.F}) + 101'325;
  x.slice(0, 18'000) += 500;
  x[5][1] = NAN;
  const auto data = make_data(TensorDict({{"x", x}}, {20'000}));
  const ModulePtr model = parse_module(R"({type: sequential, modules: [
      {type: add, in_keys: [x, x], out_keys: [twice]},
      {type: residual, in_keys: [twice], out_keys: [y], module: {type: standardize, in_keys: [twice], out_keys: [y]}},
      {type: standardize, in_keys: [x], out_keys: [z]},
      {type: standardize, in_keys: [z], out_keys: [back], restore: x}]})",
                                       data->specs());
  fit({model}, *data);
  const at::Tensor seen = x.slice(0, 0, 18'000).to(at::kDouble);
  const TensorDict state = state_dict(*model);
  CHECK(state.get({"1", "module", "mean"}).allclose(2 * seen.nanmean(0), 1e-12));
  CHECK(state.get({"2", "variance"}).allclose((seen - seen.nanmean(0)).square().nanmean(0), 1e-9));
  const TensorDict out = model->deep_copy()->forward(TensorDict({{"x", x.slice(0, 6, 18'000)}}, {17'994}));
  CHECK(out.get("z").std(0).allclose(at::tensor({1.F, 1.F, 0.F}), 1e-2));
  CHECK(out.get("back").allclose(out.get("x"), 1e-6));

  Standardize one("x", "z", {.features = 3});
  one.observe(TensorDict({{"x", x.slice(0, 0, 1)}}, {1}));
  CHECK(one.forward(TensorDict({{"x", x[1]}}, {})).get("z").isfinite().all().item<bool>());
}

TEST_CASE("class weights give LibTorch's weighted cross-entropy") {
  at::manual_seed(0);
  const at::Tensor logits = at::randn({6, 3});
  const at::Tensor labels = at::tensor({0, 0, 0, 1, 1, 2}, at::kLong);
  const auto matches = [&](const std::string& field, const at::Tensor& target, const std::vector<float>& weights) {
    const TensorDict rows({{"x", logits}, {"y", target}}, {6});
    const auto data = make_data(rows, {.validation = 0});
    const ModulePtr loss = parse_module(
        "{type: cross_entropy, in_keys: [x, y], label_smoothing: 0.1, class_weights: " + field + "}", data->specs());
    fit({loss}, *data);
    const at::Tensor wanted =
        at::cross_entropy_loss(logits, target, at::tensor(weights), at::Reduction::None, -100, 0.1);
    return loss->deep_copy()->forward(rows.copy()).get("loss").allclose(wanted, 1e-5, 1e-6);
  };
  CHECK(matches("[1, 0, 5]", labels, {1, 0, 5}));
  CHECK(matches("[1, 2, 5]", at::rand({6, 3}).softmax(-1), {1, 2, 5}));
  CHECK(matches("balanced", labels, {6.F / 9, 1, 2}));
  CHECK_ERROR(ConfigError, "a list of 3 weights", matches("[1, 2]", labels, {}));
}

TEST_CASE("the majority share and each class's recall stand beside the accuracy") {
  const TempDir dir;
  const std::string run = train_readings(dir, "data.split=last");
  const nlohmann::json summary = read_summary(run);
  CHECK(summary["majority"] == 0.98);
  CHECK(summary["recall_fault"] == 1);
  CHECK(summary["recall_ok"] > 0.95);

  TensorDict weights = read_model(run).clone();
  weights.get({"3", "bias"})[1] = 1e4;
  save(weights, dir / "always_ok.safetensors");
  CHECK_THAT(cli({"eval", run, "--weights", dir / "always_ok.safetensors"}).out,
             ContainsSubstring(
                 "accuracy 98.0%, balanced_accuracy 50.0%, majority 98.0%, recall_fault 0.0%, recall_ok 100.0%"));
}

TEST_CASE("categories, fills and statistics are the training file's in eval, on resuming and after init") {
  const TempDir dir;
  const std::string run = train_readings(dir, "data.missing=mean");
  const std::string config = dir / "readings.yaml";
  const TensorDict trained = read_model(run);
  CHECK(holds(trained.get({"scale", "count"}), {400, 400}));

  // By itself, this file would number "ok" and "south" 0, and fill in a fault's pressure.
  const std::string other =
      "data.path=" +
      dir.write("other.csv", "status;site;fixed;pressure\nok;South;0,1;NA\nok;south;0,1;101235\n").string();
  CHECK(nlohmann::json::parse(cli({"eval", run, other, "--json"}).out)["recall_ok"] == 0.5);
  REQUIRE(
      cli({"train", config, other, "data.missing=mean", "train.steps=2", "train.init=" + run, "--out", dir / "tuned"})
          .status == 0);
  CHECK(read_model(dir / "tuned").get({"scale", "mean"}).equal(trained.get({"scale", "mean"})));
  CHECK(read_summary(dir / "tuned").contains("recall_ok"));
  CHECK(cli({"train", dir / "tuned", "--extend", "2"}).status == 0);
  const fs::path unseen = dir.write("unseen.csv", "status,site,fixed,pressure\nok,south,1,1\nok,east,1,1\n");
  CHECK_THAT(cli({"eval", run, "data.path=" + unseen.string()}).err,
             ContainsSubstring("unseen.csv:3: column \"site\" of \"site\": training never saw the category \"east\""));

  Recipe(config, {.overrides = {"data.missing=mean"}}).trainer({dir / "broken"}).run([](int64_t step, const Metrics&) {
    return step < 30;
  });
  REQUIRE(cli({"train", dir / "broken", "--resume"}).status == 0);
  for (const auto& [key, value] : read_model(dir / "broken").items(Scope::Leaves))
    CHECK(value.tensor().equal(trained.get(key)));
}

TEST_CASE("run writes the input's cells and then the predictions, a class by its name and a formula as text") {
  const TempDir dir;
  const std::string run = train_readings(dir, "data.missing=drop");
  fs::remove(dir / "readings.csv");
  const fs::path input = dir.write(
      "new.csv", "Title\nnote,Site,pressure,fixed\n=1+1,north,101230,0.1\n-5,south,,0.1\n\"a,b\",south,101330,0.1\n");
  const fs::path output = dir / "out.csv";
  REQUIRE(cli({"run", run, "--input", input, "--output", output, "--keys", "predicted_label"}).status == 0);
  CHECK(read_text(output) ==
        "note,Site,pressure,fixed,predicted_label\n'=1+1,north,101230,0.1,fault\n-5,south,,0.1,\n\"a,b\",south,101330,"
        "0.1,ok\n");

  const TensorDict given({{"obs", at::tensor({101230.F, 0.1F}).view({1, 2})}, {"site", at::zeros({1}, at::kLong)}},
                         {1});
  const auto wanted = open_model(run).module->forward(given).get("logits")[0][1].item<double>();
  REQUIRE(cli({"run", run, "--input", input, "--output", output, "--keys", "logits"}).status == 0);
  const Strings lines = split(read_text(output), '\n');
  CHECK(lines.at(0) == "note,Site,pressure,fixed,logits_fault,logits_ok");
  CHECK(std::stod(split(lines.at(1), ',').at(5)) == Approx(wanted).epsilon(1e-4));
  CHECK(holds(predict_table(open_model(run), input).get("line"), {3, 5}));

  dir.write("new.csv", "\uFEFFsite;pressure;fixed\nnorth;101230;0,1\n");
  REQUIRE(cli({"run", run, "--input", input, "--output", output}).status == 0);
  CHECK(read_text(output).starts_with("\uFEFFsite;pressure;fixed;predicted_label;"));
  CHECK(read_text(output).find('.') == std::string::npos);
}

TEST_CASE("run names an unseen category, a ragged row and a missing column with their line, and writes nothing") {
  const TempDir dir;
  const std::string run = train_readings(dir);
  const fs::path output = dir.write("out.csv", "earlier");
  const auto refusal = [&](const std::string& text, const std::string& key = "logits") {
    const CliResult result =
        cli({"run", run, "--input", dir.write("new.csv", text), "--output", output, "--keys", key});
    CHECK(result.status == 2);
    return result.err;
  };
  const std::string start = "site,pressure,fixed\nnorth,1,1\n";
  CHECK_THAT(refusal(start + "nort,1,1\n"),
             ContainsSubstring("new.csv:3:") && ContainsSubstring("never saw the category \"nort\""));
  CHECK_THAT(refusal(start + "north,1\n"), ContainsSubstring("new.csv:3: the row has 2 cells"));
  CHECK_THAT(refusal("site,fixed\nnorth,1\n"), ContainsSubstring("new.csv:1: the header has no column \"pressure\""));
  CHECK_THAT(refusal(start, "logit"), ContainsSubstring("did you mean \"logits\""));
  CHECK(read_text(output) == "earlier");
  for (const auto& entry : fs::directory_iterator(dir.path()))
    CHECK_FALSE(entry.path().filename().string().starts_with('.'));
}

TEST_CASE("run writes a stored tensordict's outputs as CSV, and warns of NaN") {
  const TempDir dir;
  const fs::path config = dir.write("c.yaml", R"(
inputs: {x: {shape: [2]}}
model: {type: sequential, modules: [{type: add, in_keys: [x, x], out_keys: [y]}, {type: relu, in_keys: [x], out_keys: [z]}]}
)");
  save(TensorDict({{"x", at::tensor({0.25F, -1.F, NAN, 3.F}).view({2, 2})}}, {2}), dir / "x.safetensors");
  CHECK_THAT(
      log_of(dir, {"run", config, "--input", dir / "x.safetensors", "--output", dir / "pred.csv", "--keys", "y"}),
      ContainsSubstring("\"y\" is NaN in 1 of 2 rows, first in row 1"));
  CHECK(read_text(dir / "pred.csv") == "y_0,y_1\n0.5,-2\nNaN,6\n");
}

TEST_CASE("stored float64 data trains as float32 does, and an integer column sizes its embedding") {
  const TempDir dir;
  const std::string config = write_classifier(dir);
  REQUIRE(cli({"train", config, "--out", dir / "single"}).status == 0);
  TensorDict rows = load(dir / "rows.safetensors").clone();
  rows.set("x", rows.get("x").to(at::kDouble));
  rows.set("id", at::arange(400, at::kInt) % 7);
  save(rows, dir / "rows.safetensors");
  REQUIRE(cli({"train", config, "--out", dir / "double"}).status == 0);
  CHECK(read_model(dir / "double").get({"head", "weight"}).equal(read_model(dir / "single").get({"head", "weight"})));
  CHECK(cli({"eval", dir / "double"}).out ==
        cli({"eval", dir / "single", "data.path=" + (dir / "rows.safetensors").string(), "data.validation=0.1"}).out);
  CHECK(cli({"train", dir / "double", "--extend", "2"}).status == 0);

  const auto model_of = [&](const std::string& yaml) { return open_model(config, {.overrides = {"model=" + yaml}}); };
  CHECK(model_of("{type: embedding, in_keys: [id], embedding_dim: 3}").module->parameters()[0].size(0) == 7);
  // A model that takes the entries as they are stored gets them so.
  const Specs untouched = model_of("{type: cast, in_keys: [x]}").inputs;
  CHECK(untouched.at("x").dtype == at::kDouble);
  CHECK(untouched.at("id").classes == 0);
}

TEST_CASE("a stored NaN that reaches the loss is named before training, and a masked or unused one trains") {
  const TempDir dir;
  at::manual_seed(0);
  const at::Tensor mask = at::rand({100, 3}) > 0.3;
  const TensorDict rows({{"x", at::randn({100, 2})},
                         {"goal", at::randn({100, 3}).masked_fill(~mask, NAN)},
                         {"mask", mask},
                         {"unused", at::full({100}, NAN)}},
                        {100});
  const fs::path config = dir.write("c.yaml", R"(
data: {type: tensordict, path: rows.safetensors}
model: {type: linear, in_keys: [x], out_keys: [y], out_features: 3}
loss: {type: mse, in_keys: [y, goal, mask]}
train: {steps: 3}
)");
  save(rows, dir / "rows.safetensors");
  CHECK(cli({"train", config, "--out", dir / "fine"}).status == 0);
  rows.get("x")[71][1] = NAN;
  mask[71][0] = true;
  rows.get("goal")[71][0] = 1;
  save(rows, dir / "rows.safetensors");
  CHECK_THAT(cli({"train", config, "--out", dir / "run"}).err, ContainsSubstring("\"x\" is NaN in row 71"));
  CHECK_FALSE(fs::exists(dir / "run/metrics.jsonl"));
}

TEST_CASE("the forecast sample beats repeating the last value, and predicts for every row with a whole window") {
  const TempDir dir;
  REQUIRE(cli({"train", "configs/forecast.yaml", "train.steps=150", "train.threads=1", "--out", dir / "run"}).status ==
          0);
  const auto source =
      tensordict::detail::make_table_data({tensordict::detail::load_config("configs/forecast.yaml").child("data")});
  const TensorDict held_out = source->validation(0, source->validation_size());
  const at::Tensor last = held_out.get("past").select(1, -1).select(1, 1).view({-1, 1, 1});
  CHECK(read_summary(dir / "run")["val_loss"] < 0.6 * (held_out.get("future") - last).abs().mean().item<double>());
  REQUIRE(cli({"run", dir / "run", "--input", "configs/data/demand.csv", "--output", dir / "out.csv"}).status == 0);
  const Strings lines = split(read_text(dir / "out.csv"), '\n');
  CHECK(lines.at(0).starts_with("time,site,temperature,demand,forecast_0,"));
  CHECK(lines.at(46).ends_with(",,,,,,"));
  CHECK(split(lines.at(47), ',').size() == 10);
  CHECK(std::stod(split(lines.back(), ',').at(4)) == Approx(400).margin(120));
}

}  // namespace tensordict::testing::table_test
