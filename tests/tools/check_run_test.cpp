#include <tensordict/core/io.h>
#include <tensordict/core/ops.h>

#include "support/cli.h"
#include "support/errors.h"
#include "support/files.h"

namespace tensordict::check_run_test {

using Catch::Matchers::ContainsSubstring;
using Catch::Matchers::StartsWith;
using testing::check_refused;
using testing::cli;
using testing::CliResult;
using Strings = std::vector<std::string>;

namespace {

std::string yaml(const std::string& name) { return "tests/fixtures/yaml/" + name + ".yaml"; }
std::string fixture(const std::string& name) { return "tests/fixtures/policy/" + name + ".safetensors"; }

/// policy.yaml in plain tensor operations.
at::Tensor policy(const at::Tensor& obs) {
  const TensorDict weights = load(fixture("weights")).flatten_keys();
  const at::Tensor hidden = at::linear(obs, weights.get("trunk.weight"), weights.get("trunk.bias")).tanh();
  return at::linear(hidden, weights.get("head.weight"), weights.get("head.bias"));
}

struct Files {
  testing::TempDir folder;
  std::string input = folder / "in.safetensors";
  std::string output = folder / "out.safetensors";

  CliResult run(const TensorDict& td, const Strings& more = {}) const {
    save(td, input);
    Strings arguments{"run", yaml("policy"), "--weights", fixture("weights"), "--input", input, "--output", output};
    arguments.insert(arguments.end(), more.begin(), more.end());
    return cli(arguments);
  }
};

}  // namespace

TEST_CASE("check prints each step, however the config was saved") {
  for (const char* name : {"policy", "windows", "merge"}) {
    const CliResult result = cli({"check", yaml(name)});
    INFO(name << result.err);
    CHECK(result.status == 0);
    CHECK(result.out == R"(step     type        parameters  reads       writes
model    sequential          49
  trunk  linear              40  obs [4]     hidden [8]
  1      tanh                    hidden [8]  hidden [8]
  head   linear               9  hidden [8]  next.value [1]

49 parameters. Shapes leave the batch out.
)");
  }
}

TEST_CASE("check ends a bad config with status 2, its place and its cause") {
  const std::vector<std::array<std::string, 3>> cases{
      {"bad_duplicate", "11:7", "\"out_features\" is given twice"},
      {"bad_field", "10:7", "\"out_featurs\"; did you mean \"out_features\"?"},
      {"bad_octal", "10:21", "leading zero"},
      {"bad_tab", "4:1", "a tab"},
      {"bad_two_documents", "19:1", "second document"},
      {"bad_type", "11:13", "\"tahn\"; did you mean \"tanh\"?"},
      {"bad_width", "19:20", "is 9, but \"hidden\" has shape [8]"},
      {"bad_wiring", "8:17", "\"obz\"; did you mean \"obs\"?"}};
  for (const auto& [name, place, cause] : cases) {
    const CliResult result = cli({"check", yaml(name)});
    check_refused(result, cause);
    CHECK_THAT(result.err, StartsWith(c10::str("error: ", yaml(name), ":", place, ": ")));
    CHECK(std::ranges::count(result.err, '\n') == 1);
  }
  check_refused(cli({"check", yaml("none")}), "none.yaml");
}

TEST_CASE("check takes overrides, and validates the training sections") {
  CHECK_THAT(cli({"check", yaml("policy"), "model.modules.trunk.out_features=200"}).out,
             ContainsSubstring("1,201 parameters"));
  check_refused(cli({"check", yaml("policy"), "train={steps: 1, batch_size: 1, sead: 1}"}), "did you mean \"seed\"");
  check_refused(cli({"check", yaml("policy"), "loss={type: mse, in_keys: [next.value, target]}"}), "\"target\"");
}

TEST_CASE("the drawing joins each reader to the latest writer of its key, and names stay text") {
  const std::string dot = cli({"check", yaml("policy"), "--dot", R"(model.modules.0.name=a"\N&lt;)"}).out;
  CHECK_THAT(dot, StartsWith("digraph"));
  CHECK_THAT(dot, ContainsSubstring(R"(n1 [label="a\"\\N&amp;lt;: linear\n40 parameters"])"));
  CHECK_THAT(dot, ContainsSubstring(R"(n4 [label="next.value [1]")"));
  CHECK_THAT(dot, Catch::Matchers::EndsWith(R"(  n0 -> n1;
  n1 -> n2 [label="  hidden [8]"];
  n2 -> n3 [label="  hidden [8]"];
  n3 -> n4;
}
)"));
}

TEST_CASE("copies that look alike are shown once") {
  const std::string repeat = "model.modules.1.repeat=12";
  const std::string table = cli({"check", yaml("policy"), repeat}).out;
  CHECK_THAT(table, ContainsSubstring("repeat 12"));
  CHECK(table.find("tanh") == table.rfind("tanh"));
  CHECK_THAT(cli({"check", yaml("policy"), repeat, "--dot"}).out, ContainsSubstring("tanh × 12"));
}

TEST_CASE("the drawing leads every term into a sum of losses, and a residual's input around its module") {
  const testing::TempDir folder;
  const std::string dot = cli({"check", "--dot", folder.write("c.yaml", R"(inputs: {x: {shape: [2]}}
model: {type: residual, in_keys: [x], module: {type: tanh, in_keys: [x]}}
loss: {type: weighted_sum, terms: [&mse {type: mse, in_keys: [x, x]}, *mse]}
)")})
                              .out;
  for (const char* edge :
       {"n0 -> n1", "n0 -> n2", "n1 -> n2", "n2 -> n3", "n2 -> n4", "n3 -> n5", "n4 -> n5", "n5 -> n6"}) {
    CHECK_THAT(dot, ContainsSubstring(edge));
  }
  CHECK(std::ranges::count(dot, '>') == 8);
}

TEST_CASE("check asks for the data's path only when it cannot know the inputs without it") {
  CHECK(cli({"check", yaml("policy"), "data.type=tensordict"}).status == 0);
  check_refused(cli({"check", yaml("policy"), "data.type=tensordict", "inputs="}), "add data.path=");
  check_refused(cli({"check", yaml("policy"), "data.type=tensordict", "data.path=none.safetensors"}),
                "none.safetensors");
}

TEST_CASE("run gives what PyTorch gives for the same weights and input") {
  const Files files;
  const CliResult result = cli(
      {"run", yaml("policy"), "--weights", fixture("weights"), "--input", fixture("input"), "--output", files.output});
  REQUIRE(result.status == 0);
  const at::Tensor expected = load(fixture("expected")).flatten_keys().get("next.value");
  const TensorDict output = load(files.output);
  CHECK(output.batch_size() == at::IntArrayRef{5});
  CHECK(output.get({"next", "value"}).allclose(expected, 0, 1e-5));
}

TEST_CASE("run takes any batch shape, in batches of any size") {
  const Files files;
  at::manual_seed(0);
  for (const std::vector<int64_t>& shape : {std::vector<int64_t>{4}, {0, 4}, {7, 4}, {3, 5, 4}}) {
    const at::Tensor obs = at::randn(shape);
    for (const char* rows : {"1", "4", "100"}) {
      const CliResult result =
          files.run(TensorDict({{"obs", obs.to(at::kDouble)}, {"other", at::ones({2})}}, {}), {"--batch-size", rows});
      INFO(result.err);
      REQUIRE(result.status == 0);
      const TensorDict output = load(files.output);
      CHECK(output.batch_size() == obs.sizes().slice(0, obs.dim() - 1));
      REQUIRE(output.get({"next", "value"}).sizes() == policy(obs).sizes());
      CHECK(output.get({"next", "value"}).allclose(policy(obs), 0, 1e-5));
    }
  }
}

TEST_CASE("run names what is wrong with its input, and writes nothing") {
  const Files files;
  const TensorDict sound({{"obs", at::ones({2, 4})}}, {2});
  check_refused(files.run(TensorDict({{"obz", at::ones({2, 4})}}, {})), "has no \"obs\"");
  check_refused(files.run(TensorDict({{"obs", at::ones({2, 3})}}, {})), "is [3] where the config has [4]");
  check_refused(files.run(TensorDict({{"obs", at::ones({})}}, {})), "each row should be [4]");
  check_refused(files.run(TensorDict({{"obs", at::ones({2, 4}, at::kLong)}}, {})),
                "is int64, and the model takes float32");
  check_refused(files.run(TensorDict({{"obs", at::ones({4})}}, {4})), "each row should be [4]");
  check_refused(files.run(sound, {"--batch-size", "0"}), "at least 1");
  // This message lists the weights on further lines.
  const CliResult misfit = files.run(sound, {"model.modules.0.out_features=9"});
  CHECK(misfit.status == 2);
  CHECK(misfit.out.empty());
  CHECK_THAT(misfit.err, ContainsSubstring("trunk.weight"));
  CHECK_FALSE(std::filesystem::exists(files.output));

  check_refused(cli({"run", yaml("policy"), "--input", files.input, "--output", files.input}), "would replace");
  CHECK(equal(load(files.input), sound));
}

}  // namespace tensordict::check_run_test
