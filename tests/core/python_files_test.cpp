// What Python tensordict's writers can produce. tests/fixtures/make_python_files.py wrote the files in python/.

#include <tensordict/core/io.h>
#include <tensordict/core/io/files.h>

#include <catch2/generators/catch_generators.hpp>

#include "core/kinds.h"
#include "support/errors.h"

namespace tensordict::testing::python_files_test {

using at::indexing::Slice;
using Names = std::vector<std::string>;
namespace fs = std::filesystem;

namespace {

at::Tensor counting(at::IntArrayRef shape) { return make_ids(shape, 0); }

struct Loaded {
  explicit Loaded(const std::string& name) : td(load("tests/fixtures/" + name, {.skipped = &skipped})) {}

  Names skipped;
  TensorDict td;
};

fs::path copy_of(const std::string& name, const TempDir& folder) {
  const fs::path source = "tests/fixtures/" + name;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(source)) {
    if (entry.is_regular_file()) folder.write(entry.path().lexically_relative(source), read_text(entry.path()));
  }
  return folder.path();
}

}  // namespace

TEST_CASE("a lazy stack that Python saved over a longer one has the members that it recorded") {
  CHECK(equal(Loaded("memmap/stale_members").td, TensorDict({{"x", at::tensor({10.F, 11.F}).view({2, 1})}}, {2})));
  CHECK(Loaded("python/stale_child").td.get({"stack", "x"}).equal(counting({1, 2})));
  CHECK(Loaded("python/stale_child/stack").td.get("x").equal(counting({1, 2})));

  const TempDir folder;
  tensordict::detail::remove_tree(copy_of("memmap/stale_members", folder) / "1");
  CHECK_ERROR(IoError, "member", load(folder.path()));
}

TEST_CASE("an infinite Python number is reported as left out") {
  const Loaded file("memmap/infinite_note");
  CHECK(equal(file.td, TensorDict({{"obs", at::arange(3.0)}}, {3})));
  CHECK(file.skipped == Names{"best"});
}

TEST_CASE("Python's safetensors files keep their batch size and their keys") {
  const Loaded file("safetensors/python_layout.safetensors");
  CHECK(file.td.batch_size().equals({3}));
  CHECK(file.td.keys() == Keys{"obs", "a.b", "tag"});
  CHECK(file.td.get("obs").sizes().equals({3, 2}));
  CHECK(file.td.get_texts("tag") == Names(3, "x"));
}

TEST_CASE("a safetensors file describes itself as Python's from_safetensors expects") {
  const TempDir folder;
  const TensorDict child({{"b", counting({3, 2})}}, {3, 2});
  save(TensorDict({{"a.b", counting({3})}, {"a", child}}, {3}), folder / "file.safetensors");
  std::string header = read_text(folder / "file.safetensors");
  std::erase(header, '\\');
  CHECK_THAT(header, Catch::Matchers::ContainsSubstring(
                         R"("tensordict":"{"version":1,"root":{"batch_size":[3],"names":null,"keys":{)"
                         R"("a.b":{"tensor":"a.b"},)"
                         R"("a":{"td":{"batch_size":[3,2],"names":null,"keys":{"b":{"tensor":"a.b#2"}}}}}}}")"));
}

TEST_CASE("a layout of Python's that does not fit its file is refused") {
  const TempDir folder;
  const auto load_with = [&](std::string_view from, std::string_view to) {
    std::string file = read_text("tests/fixtures/safetensors/python_layout.safetensors");
    return load(folder.write("file.safetensors", file.replace(file.find(from), from.size(), to)));
  };
  CHECK_ERROR(IoError, "format version 2", load_with(R"(version\": 1)", R"(version\": 2)"));
  CHECK_ERROR(IoError, "batch size [4]", load_with("[3]", "[4]"));
  CHECK_ERROR(IoError, "missing", load_with(R"(tensor\": \"obs)", R"(tensor\": \"a.b)"));
  CHECK_ERROR(IoError, "leaves out", load_with(R"({\"tensor\": \"obs\"})", R"({\"non_tensor\":1234})"));
}

TEST_CASE("a tensorclass of any name loads as its tensors and texts") {
  const Loaded file(GENERATE(as<std::string>(), "python/classes", "python/classes.safetensors"));
  CHECK(equal(file.td, TensorDict({{{"about", "width"}, counting({2})},
                                   {{"video", "frames"}, counting({2, 3})},
                                   {"label", Texts("cat")}},
                                  {2})));
  CHECK(file.skipped.empty());
}

TEST_CASE("whatever is not a tensor of the batch is reported, and the rest keeps its order") {
  const auto [name, last] =
      GENERATE(table<std::string, std::string>({{"values", "each"}, {"values.safetensors", "whole"}}));
  const Loaded file("python/" + name);
  CHECK(equal(file.td, TensorDict({{"z", counting({2})}, {"a", counting({2})}}, {2})));
  CHECK(file.td.keys() == Keys{"z", "a"});
  CHECK(file.skipped == Names{"", "odd", last});
}

TEST_CASE("a nested lazy stack whose members differ makes its parent one, or becomes numbered children") {
  const TensorDict rows = Loaded("python/ragged_rows").td;
  CHECK(rows.get("obs").equal(counting({2})));
  const TensorDict agents = Loaded("python/ragged_agents").td;
  for (const int64_t i : {0, 1}) {
    CHECK(rows.index({i}).get({"rows", "x"}).equal(counting({3 + i})));
    CHECK(agents.get({"agents", std::to_string(i), "x"}).equal(counting({2, 3 + i})));
  }

  const TempDir folder;
  load(copy_of("python/ragged_rows", folder), {.write_through = true}).fill_(7);
  CHECK(load(folder.path()).index({1}).get({"rows", "x"}).equal(at::full({4}, 7, at::kLong)));
}

TEST_CASE("members with different batch sizes load with those dimensions as features") {
  const TensorDict td = Loaded("python/lengths").td;
  CHECK(td.batch_size().equals({2}));
  CHECK(td.index({1}).get("x").equal(counting({4})));
}

TEST_CASE("Python's rows and views of another tensordict load as what they show") {
  const at::Tensor grid = counting({3, 4});
  CHECK(equal(Loaded("python/sub").td, TensorDict({{"x", grid.index({at::tensor({2, 0}), Slice(1)})}}, {2, 3})));
  CHECK(equal(Loaded("python/permuted").td, TensorDict({{"x", grid.t()}}, {4, 3})));

  const TempDir folder;
  copy_of("python/sub", folder);
  for (const char* index : {"3", "1.5", R"(["list", [0, [1]]])", R"(["slice", {"step": 0}])", R"(["other"])"}) {
    folder.write("meta.json", c10::str(R"({"_type": "", "index": )", index, "}"));
    CHECK_ERROR(IoError, "meta.json", load(folder.path()));
  }
}

}  // namespace tensordict::testing::python_files_test
