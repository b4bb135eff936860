#include <tensordict/core/tree.h>

#include <catch2/catch_approx.hpp>
#include <catch2/catch_test_macros.hpp>
#include <nlohmann/json.hpp>

#include "support/cli.h"
#include "support/files.h"

using namespace tensordict;
using namespace tensordict::testing;
using Json = nlohmann::json;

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

  // Three gathers, two steps and two passes, for each sample at each batch size.
  const Json events = Json::parse(read_text(dir / "trace.json")).at("traceEvents");
  CHECK(events.size() == 7 * 3 * 2);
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
