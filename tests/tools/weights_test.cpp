// Weights that were saved under other names.

#include <tensordict/core/ops.h>
#include <tensordict/models/model.h>

#include "support/errors.h"
#include "tools/training.h"

namespace tensordict::testing::weights_test {

using Catch::Matchers::ContainsSubstring;
using Strings = std::vector<std::string>;

TEST_CASE("edits go by whole names, and one that does nothing or loses a weight is refused") {
  const at::Tensor one = at::ones({1});
  const TensorDict stored({{{"net", "0", "w"}, one}, {"net2.w", one}, {"log_std", one}}, {});
  const auto names = [&](const WeightEdits& edits) { return edit_weights(stored, edits).flatten_keys().keys(); };
  CHECK(names({.ignore = {"net"}}) == Keys{"net2.w", "log_std"});
  CHECK(names({.ignore = {"*.w"}, .rename = {{"log_std", "a.b"}}}) == Keys{"a.b"});
  CHECK(names({.rename = {{"net", ""}, {"", "all"}}}) == Keys{"0.w", "all.net2.w", "all.log_std"});
  CHECK_ERROR(KeyError, "did you mean \"log_std\"", names({.ignore = {"logstd"}}));
  CHECK_ERROR(KeyError, "starts with \"ne\"", names({.rename = {{"ne", "x"}}}));
  CHECK_ERROR(KeyError, "as another weight does", names({.rename = {{"net.0", "net2"}}}));
}

TEST_CASE("every command that takes weights can ignore and rename some") {
  const TempDir dir;
  const std::string config = write_classifier(dir);
  REQUIRE(cli({"train", config, "--out", dir / "run"}).status == 0);
  const TensorDict own = read_model(dir / "run");
  const std::string foreign = dir / "foreign.safetensors";
  save(own.copy().rename_key("trunk", {"features", "net"}).set("log_std", at::zeros({1})), foreign);
  const auto edited = [](Strings command) {
    command.insert(command.end(), {"--ignore", "log_std", "--rename", "features.net=trunk"});
    const CliResult result = cli(command);
    REQUIRE(result.err.empty());
    return result.out;
  };

  const Strings run{"run", config, "--weights", foreign, "--input", dir / "rows.safetensors", "--output", dir / "out"};
  CHECK_THAT(cli(run).err, ContainsSubstring("unexpected: ") && ContainsSubstring("log_std"));
  edited(run);
  CHECK(load(dir / "out")
            .get("logits")
            .allclose(load_pipeline(dir / "run")->forward(load(dir / "rows.safetensors")).get("logits"), 0, 1e-5));
  CHECK(edited({"eval", config, "--weights", foreign}) == cli({"eval", dir / "run"}).out);
  edited({"train", config, "--weights", foreign, "optimizer.lr=0", "train.steps=1", "--out", dir / "tuned"});
  CHECK(equal(read_model(dir / "tuned"), own));
  edited({"convert", foreign, dir / "own.safetensors"});
  CHECK(equal(load(dir / "own.safetensors").flatten_keys(), own.flatten_keys()));

  CHECK_THAT(cli({"eval", config, "--weights", foreign, "--rename", "trunk"}).err, ContainsSubstring("OLD=NEW"));
  CHECK_THAT(cli({"eval", config, "--ignore", "log_std"}).err, ContainsSubstring("no weights to edit"));
  const std::string pickle = dir.write("policy.pt", "PK\3\4");
  for (const Strings& command : {Strings{"eval", config, "--weights", pickle}, {"eval", pickle}, {"inspect", pickle}}) {
    CHECK_THAT(cli(command).err, ContainsSubstring("safetensors.torch.save_file"));
  }
}

}  // namespace tensordict::testing::weights_test
