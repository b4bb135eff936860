#include <tensordict/core/tree.h>
#include <tensordict/models/tree_predictions.h>
#include <tensordict/nn/make_module.h>

#include <catch2/catch_approx.hpp>
#include <catch2/catch_test_macros.hpp>
#include <nlohmann/json.hpp>

#include "tools/training.h"

namespace tensordict::testing::profile_command_test {

using Catch::Matchers::ContainsSubstring;
using Json = nlohmann::json;
using Strings = std::vector<std::string>;
namespace fs = std::filesystem;

namespace {

constexpr const char* kModel = R"(
model:
  type: sequential
  modules:
    - {type: linear, name: 'a "trunk"', in_keys: [x], out_keys: [h], out_features: 8}
    - {type: linear, name: head, in_keys: [h], out_keys: [logits], out_features: 2}
)";

/// Batches of 4 floats and a label. Its tree, if it has one, holds something else.
class Source : public DataSource {
 public:
  explicit Source(bool has_tree) : has_tree_(has_tree) {}

  Specs specs() const override { return {{"x", {{4}}}, {"label", {{}, at::kLong, 2}}}; }
  TensorDict sample(int64_t size, at::Generator& /*generator*/) override {
    return TensorDict({{"x", torch::rand({size, 4})}, {"label", torch::zeros({size}, at::kLong)}}, {size});
  }
  const Tree* tree() const override { return has_tree_ ? &tree_ : nullptr; }

 private:
  bool has_tree_;
  Tree tree_{TensorDict({{"move", torch::zeros({3}, at::kByte)}}, {}), 10};
};

Json profile_with_data(bool has_tree) {
  const TempDir dir;
  const std::string rest = "data: {type: mine}\nloss: {type: cross_entropy, in_keys: [logits, label]}\n";
  Registry registry = Registry::builtin();
  registry.add_data("mine", [=](const Config& /*config*/) { return std::make_shared<Source>(has_tree); });
  const CliResult result =
      cli({"profile", dir.write("c.yaml", kModel + rest).string(), "train.batch_size=8", "--json", "--repeats", "2"},
          registry);
  REQUIRE(result.err.empty());
  return Json::parse(result.out);
}

/// The JSON of a short profile.
Json quick_profile(Strings arguments) {
  arguments.insert(arguments.begin(), "profile");
  arguments.insert(arguments.end(), {"--batch-sizes", "4", "--repeats", "1", "--json"});
  const CliResult result = cli(arguments);
  REQUIRE(result.err.empty());
  return Json::parse(result.out);
}

struct ConfigWithInputs {
  TempDir dir;
  std::string config = dir.write("c.yaml", std::string("inputs: {x: {shape: [4]}}") + kModel).string();
};

}  // namespace

TEST_CASE_METHOD(ConfigWithInputs, "profile prints JSON and writes a trace for a config without data") {
  const CliResult result = cli({"profile", config, "--batch-sizes", "2,5", "--repeats", "3", "--json", "--trace",
                                (dir / "trace.json").string()});
  REQUIRE(result.status == 0);
  const Json report = Json::parse(result.out);
  REQUIRE(report.at("gather").size() == 2);
  CHECK(report["gather"][1]["bytes"] == 5 * 16);
  REQUIRE(report.at("modules").size() == 4);
  CHECK(report["modules"][0]["name"] == "a \"trunk\"");
  CHECK(report["passes"][0]["backward"].at("median_us") > 0);

  // Three gathers, the batch, two steps and two passes, for each sample at each batch size.
  const Json events = Json::parse(read_text(dir / "trace.json")).at("traceEvents");
  CHECK(std::ranges::count_if(events, [](const Json& event) { return event.at("tid") == 0; }) == 8 * 3 * 2);
  CHECK(events[0]["ph"] == "X");

  // Of three samples, the median is the second longest and the 99th percentile the longest.
  for (const auto& [side, name] : {std::pair{"tree", "gather"}, {"stack", "stack"}, {"index_select", "index_select"}}) {
    std::vector<double> samples;
    for (const Json& event : events) {
      if (event.at("name") == name && event.at("args").at("batch_size") == 2) samples.push_back(event.at("dur"));
    }
    REQUIRE(samples.size() == 3);
    std::ranges::sort(samples);
    CHECK(samples[0] > 0);
    CHECK(report["gather"][0][side].at("median_us").get<double>() == Catch::Approx(samples[1]).margin(0.01));
    CHECK(report["gather"][0][side].at("p99_us").get<double>() == Catch::Approx(samples[2]).margin(0.01));
  }
}

TEST_CASE_METHOD(ConfigWithInputs, "profile prints tables by default") {
  const std::string out = cli({"profile", config, "--repeats", "1"}).out;
  for (const char* word : {"index_select", "rows/s", "GB/s", "batch size 256", "head", "(backward)"}) {
    CHECK(out.find(word) != std::string::npos);
  }
}

TEST_CASE("profile times the data's own tree, or one that it fills with the data") {
  const Json own = profile_with_data(true);
  CHECK(own["nodes"] == 1);
  CHECK(own["gather"][1]["bytes"] == 8 * 3);
  CHECK(own["modules"][2]["name"] == "loss");
  const Json filled = profile_with_data(false);
  CHECK(filled["nodes"] == 100'000);
  CHECK(filled["gather"][2]["bytes"] == 32 * (16 + 8));
}

TEST_CASE_METHOD(ConfigWithInputs, "profile reports bad input with status 2") {
  CHECK(cli({"profile", config, "--batch-sizes", "0"}).status == 2);
  CHECK(cli({"profile", config, "--batch-sizes", "1000000000000"}).status == 2);
  CHECK(cli({"profile", config, "model.modules.0.in_keys=[y]"}).status == 2);
  CHECK(cli({"profile", (dir / "missing.yaml").string()}).status == 2);
  CHECK(cli({"profile", config, "--repeats", "1", "--trace", config + "/trace.json"}).status == 2);
}

TEST_CASE("profile takes a run folder and leaves it as it was, also when its data has gone") {
  const TempDir dir;
  const std::string run = dir / "run";
  REQUIRE(cli({"train", write_classifier(dir), "train.steps=6", "--out", run}).status == 0);
  const auto contents = [&] {
    std::map<fs::path, std::string> files;
    for (const auto& file : fs::recursive_directory_iterator(run)) {
      if (file.is_regular_file()) files[file.path()] = read_text(file.path());
    }
    return files;
  };
  const auto before = contents();
  const Json report = quick_profile({run});
  CHECK(contents() == before);
  CHECK(report["passes"][0]["optimizer"].at("median_us") > 0);
  CHECK(report["passes"][0]["memory"]["weights"] == 4 * (3 * 16 + 17 * 2));
  CHECK(report["parts"][0]["parts"][3]["name"] == "head");
  CHECK(report["parts"][0]["parts"][3]["forward"]["flops"] == 2 * 4 * 16 * 2);
  CHECK(report["parts"][1]["name"] == "loss");
  CHECK(quick_profile({run, "optimizer.groups={trunk: {frozen: true}}"})["parts"][0]["parts"][0]["backward"].is_null());

  fs::remove(dir / "rows.safetensors");
  CHECK(quick_profile({run})["parts"].size() == 1);
  check_refused(cli({"profile", run, "data.path=absent.safetensors"}), "absent.safetensors");
}

TEST_CASE("profile runs the paths of the tree sample, and shows their padding") {
  const Json report =
      quick_profile({"tree_transformer", "data.game={rows: 2, columns: 3, k: 3}", "model.out_features=6"});
  const Json& entries = report["passes"][0]["entries"];
  const auto mask = std::ranges::find_if(entries, [](const Json& entry) { return entry["name"] == "mask"; });
  REQUIRE(mask != entries.end());
  CHECK(mask->at("padding").is_number());
  CHECK(report["parts"][0]["parts"][0]["parts"][1]["parts"][1]["name"] == "encoder.0.attention");
}

TEST_CASE("profile --compiled times inference both ways") {
  const TempDir dir;
  const Json report = quick_profile({write_classifier(dir), "--compiled"});
  const Json& pass = report["passes"][0];
  CHECK(pass["backward"].is_null());
  CHECK(pass["optimizer"].is_null());
  CHECK(pass["compiled"]["forward"].at("median_us") > 0);
  CHECK(pass["compiled"]["fallbacks"] == Json::array());
  CHECK(report["parts"].size() == 1);
}

TEST_CASE("profile --compiled runs children in pieces of different lengths") {
  const TempDir dir;
  const std::string config = dir.write("children.yaml", R"(
data: {type: tree, game: {rows: 2, columns: 3, k: 3}, sample: children, keys: [move], by_length: true}
model: {type: transformer, in_keys: [children.move, mask], out_keys: [guess], width: 8, heads: 1, encoder_layers: 1,
        decoder_layers: 0, pool: mean, out_features: 1}
)");
  const CliResult result = cli({"profile", config, "--compiled", "--batch-sizes", "512", "--repeats", "1", "--json"});
  REQUIRE(result.err.empty());
  const Json pass = Json::parse(result.out)["passes"][0];
  CHECK(pass["pieces"] > 1);
  CHECK(pass["compiled"]["forward"].at("median_us") > 0);
}

TEST_CASE("run --compiled gives the same results for stored rows, a table and a tree") {
  const TempDir dir;
  Tree tree(TensorDict({{"op", torch::zeros({}, at::kLong)}}, {}), 40);
  for (int64_t n = 1; n < 40; ++n) {
    tree.add_child(tree.nodes()[n / 2].item<int64_t>(), n, TensorDict({{"op", torch::tensor(n % 5)}}, {}));
  }
  save(tree, dir / "tree.safetensors");
  const std::string paths = dir.write("paths.yaml", R"(
data: {type: tree, path: tree.safetensors, sample: paths}
model: {type: transformer, in_keys: [path.op, mask], out_keys: [guess], width: 8, heads: 1, encoder_layers: 1,
        decoder_layers: 0, pool: mean, out_features: 1, init_std: 0.5}
)");
  for (const auto& [config, input] :
       {std::pair<std::string, std::string>{"actor_critic", "configs/data/thrusters.safetensors"},
        {"forecast", "configs/data/demand.csv"},
        {paths, dir / "tree.safetensors"}}) {
    CAPTURE(config);
    const Strings command{"run", config, "--input", input, "--batch-size", config == paths ? "13" : "500", "--output"};
    const auto output = [&](const Strings& more) {
      Strings all = command;
      all.insert(all.end(), more.begin(), more.end());
      REQUIRE(cli(all).err.empty());
      return load(more[0]);
    };
    const TensorDict plain = output({dir / "plain.safetensors"}).clone();
    const TensorDict compiled = output({dir / "compiled.safetensors", "--compiled"});
    REQUIRE(compiled.keys(Scope::Leaves) == plain.keys(Scope::Leaves));
    CHECK(allclose(compiled, plain, 1e-4, 1e-4));
  }
}

TEST_CASE("predicting with a compiled model tells of its fallbacks once, and refuses a branch on a value") {
  Tree tree(TensorDict({{"x", torch::rand({3})}}, {}), 9);
  tree.add_children(tree.root().id(), torch::arange(8), TensorDict({{"x", torch::rand({8, 3})}}, {8}));
  const auto model_of = [](const auto& function) { return Model{make_module(function, {"x"}, {"y"}), {{"x", {{3}}}}}; };
  Strings warnings;
  const PredictOptions options{
      .batch_size = 2, .compiled = true, .warn = [&](const std::string& message) { warnings.push_back(message); }};
  const TensorDict output = predict(model_of([](const at::Tensor& x) { return x.digamma(); }), tree, options);
  CHECK(output.get("y").allclose(tree.gather(tree.nodes()).get("x").digamma()));
  REQUIRE(warnings.size() == 1);
  CHECK_THAT(warnings[0], ContainsSubstring("digamma"));
  const Model branch = model_of([](const at::Tensor& x) { return x.sum().item<float>() > 9 ? -x : x; });
  CHECK_THROWS_WITH(predict(branch, tree, options), ContainsSubstring("cannot be compiled"));
}

namespace {

/// Null if there is none of that name, at any depth.
Json find_phase(const Json& holder, const std::string& name) {
  for (const Json& phase : holder["phases"]) {
    if (phase["name"] == name) return phase;
    if (Json inner = find_phase(phase, name); !inner.is_null()) return inner;
  }
  return {};
}

}  // namespace

TEST_CASE("profile covers an agent's acting and updates, and self-play's search") {
  const Json ppo = quick_profile({"ppo_cart_pole", "env.count=2", "train.algorithm.rollout=8",
                                  "train.algorithm.epochs=3", "train.batch_size=4"})["steps"];
  CHECK(find_phase(ppo, "acting")["calls"] == 1);
  CHECK(find_phase(find_phase(ppo, "updates"), "optimizer")["calls"] == 3 * 4);
  // Kernels go by the config's own paths, however the algorithm groups the steps.
  for (const Json& kernel : ppo["kernels"]) {
    CHECK_THAT(kernel["module"].get<std::string>(),
               Catch::Matchers::Matches(R"re(backward|(backward of )?step "\w[\w.]*" .*)re"));
  }

  // Its first steps only act.
  const Json dqn =
      quick_profile({"dqn_cart_pole", "env.count=1", "train.algorithm.rollout=2", "train.algorithm.rounds=5",
                     "train.algorithm.updates=3", "train.algorithm.warmup=45"})["steps"];
  CHECK(find_phase(dqn, "acting")["calls"] == 5);
  CHECK(find_phase(dqn, "optimizer")["calls"] == 15);

  const Json games = quick_profile(
      {"self_play", "data.games=4", "data.simulations=4", "data.play_every=7", "data.policy=puct"})["steps"];
  const Json playing = find_phase(games, "playing");
  CHECK(playing["calls"].get<double>() * games["samples"].get<double>() == Catch::Approx(1));
  CHECK(find_phase(playing, "search")["calls"] > playing["calls"]);
  for (const Json& steps : {ppo, dqn, games}) {
    double phases = 0;
    for (const Json& phase : steps["phases"]) phases += phase["mean_us"].get<double>();
    CHECK(phases <= steps["mean_us"].get<double>());
  }
}

}  // namespace tensordict::testing::profile_command_test
