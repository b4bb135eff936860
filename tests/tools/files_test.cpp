// The inspect and convert commands.

#include "support/files.h"

#include <tensordict/core/io.h>
#include <tensordict/core/ops.h>

#include "support/cli.h"
#include "support/errors.h"

namespace tensordict::testing::files_test {

using Catch::Matchers::ContainsSubstring;

TEST_CASE("inspect shows keys, shapes and dtypes as text or JSON") {
  CHECK_THAT(cli({"inspect", "tests/fixtures/memmap/lazy"}).out, ContainsSubstring("step: int64 [3, 2, 2]"));
  CHECK(cli({"inspect", "tests/fixtures/memmap/string_entry", "--json"}).out ==
        R"({"kind":"Plain","batch_size":[3],"entries":[{"key":["obs"],"dtype":"float32","shape":[3]},)"
        R"({"key":["label"],"dtype":"text","shape":[3]}],"skipped":[]})"
        "\n");
  CHECK_THAT(cli({"inspect", "tests/fixtures/version_1/record.safetensors", "--json"}).out,
             ContainsSubstring(R"({"key":["next","agents"],"batch_size":[2,2]})"));
}

TEST_CASE("convert goes to a file and back without a change") {
  const TempDir dir;
  const std::string source = "tests/fixtures/memmap/dtypes";
  REQUIRE(cli({"convert", source, dir / "data.safetensors"}).status == 0);
  REQUIRE(cli({"convert", dir / "data.safetensors", dir / "back"}).status == 0);
  CHECK(equal(load(dir / "back"), load(source)));

  const CliResult onto_itself = cli({"convert", dir / "back", dir / "back/."});
  CHECK(onto_itself.status == 2);
  CHECK_THAT(onto_itself.err, ContainsSubstring("are both"));
}

TEST_CASE("inspect marks an entry that only some members of a lazy stack have") {
  const TempDir dir;
  const TensorDict both({{"a", at::ones({})}, {"b", at::ones({})}}, {});
  save(lazy_stack({both, both.exclude({"b"})}), dir / "data");
  CHECK_THAT(cli({"inspect", dir / "data", "--json"}).out,
             ContainsSubstring(R"({"key":["b"],"in_some_members":true})"));
}

TEST_CASE("NumPy files are converted, inspected and trained on") {
  const TempDir dir;
  const CliResult result = cli({"convert", "configs/data/thrusters.safetensors", dir / "data.npz"});
  if (result.err.find("no libzip") != std::string::npos) SKIP("built without libzip");
  REQUIRE(std::filesystem::is_regular_file(dir / "data.npz"));
  CHECK(equal(load(dir / "data.npz"), load("configs/data/thrusters.safetensors")));
  CHECK(cli({"eval", "actor_critic", "data.path=" + (dir / "data.npz").string(), "data.validation=0.1"}).out ==
        cli({"eval", "actor_critic"}).out);
  CHECK_THAT(cli({"inspect", "tests/fixtures/numpy/grid.npy"}).out, ContainsSubstring("grid: float32 [2, 3]"));
  CHECK_THAT(cli({"convert", dir / "data.npz", dir / "data.npy"}).err, ContainsSubstring("end the name in .npz"));
}

TEST_CASE("a damaged file is bad input, and nothing is written") {
  const TempDir dir;
  const std::string damaged = "tests/fixtures/safetensors/bad_short.safetensors";
  for (const CliResult& result : {cli({"inspect", damaged}), cli({"convert", damaged, dir / "out"})}) {
    CHECK(result.status == 2);
    CHECK(result.out.empty());
    CHECK_THAT(result.err, ContainsSubstring(damaged) && ContainsSubstring("cut short"));
  }
  CHECK(std::filesystem::is_empty(dir.path()));
}

}  // namespace tensordict::testing::files_test
