// Reading files: those that Python wrote, those of earlier releases, and damaged ones.

#include <tensordict/core/io.h>
#include <tensordict/core/io/files.h>

#include <cstring>
#include <fstream>

#include "core/kinds.h"
#include "support/errors.h"

namespace tensordict::testing::load_test {

using Catch::Matchers::ContainsSubstring;
namespace fs = std::filesystem;

namespace {

fs::path fixture(const std::string& name) { return "tests/fixtures/" + name; }

TensorDict nested_sample(float shift = 0) {
  return TensorDict({{"obs", at::arange(12.0).view({3, 4}) + shift},
                     {{"next", "done"}, at::arange(3).eq(1)},
                     {{"next", "step"}, at::arange(6).view({3, 2})}},
                    {3});
}

std::string safetensors(const std::string& header, std::size_t data_bytes) {
  std::string bytes(sizeof(std::uint64_t), '\0');
  const std::uint64_t length = header.size();
  std::memcpy(bytes.data(), &length, sizeof length);
  return bytes + header + std::string(data_bytes, '\0');
}

std::string replaced(std::string text, std::string_view from, std::string_view to) {
  return text.replace(text.find(from), from.size(), to);
}

int64_t private_kilobytes() {
  std::ifstream status("/proc/self/status");
  int64_t kilobytes = -1;
  for (std::string word; status >> word;) {
    if (word == "RssAnon:") status >> kilobytes;
  }
  return kilobytes;
}

}  // namespace

TEST_CASE("folders that Python wrote load") {
  CHECK(equal(load(fixture("memmap/nested")), nested_sample()));
  CHECK(equal(load(fixture("memmap/long_file")), nested_sample()));
  CHECK(equal(load(fixture("memmap/lazy")), stack({nested_sample(), nested_sample(100)}, 1)));
  CHECK(load(fixture("memmap/lazy")).kind() == Kind::LazyStack);
  CHECK(equal(load(fixture("memmap/empty_leaf")),
              TensorDict({{"none", at::zeros({0, 3})}, {"scalar", at::full({}, 7.0)}}, {})));

  const std::vector<std::pair<Key, at::ScalarType>> dtypes{{"float16", at::kHalf},
                                                           {"bfloat16", at::kBFloat16},
                                                           {"float32", at::kFloat},
                                                           {"float64", at::kDouble},
                                                           {"int8", at::kChar},
                                                           {"int16", at::kShort},
                                                           {"int32", at::kInt},
                                                           {"int64", at::kLong},
                                                           {"uint8", at::kByte},
                                                           {"bool", at::kBool},
                                                           {"complex64", at::kComplexFloat}};
  TensorDict typed({}, {3});
  for (const auto& [key, dtype] : dtypes) typed.set(key, at::arange(3).to(dtype));
  CHECK(equal(load(fixture("memmap/dtypes")), typed));

  const TensorDict escaped = load(fixture("memmap/escaped"));
  for (const char* name : {"a/b", "two words", "größe"}) CHECK(escaped.get(name).equal(at::arange(3)));

  CHECK(equal(load(fixture("memmap/string_entry")),
              TensorDict({{"obs", at::arange(3.0)}, {"label", Texts("cat")}}, {3})));
}

TEST_CASE("the unescaped file names of older Python releases are found") {
  const TempDir folder;
  save(TensorDict({{{"a b", "c d"}, at::ones({2})}}, {2}), folder / "data");
  fs::rename(folder / "data/a%20b/c%20d.memmap", folder / "data/a%20b/c d.memmap");
  fs::rename(folder / "data/a%20b", folder / "data/a b");
  CHECK(load(folder / "data").get({"a b", "c d"}).equal(at::ones({2})));
}

TEST_CASE("no name in a meta.json reaches outside its folder") {
  const TempDir folder;
  save(TensorDict({{"secret", at::ones({1})}, {{"data", "inner"}, at::ones({1})}}, {}), folder / "outer");
  const std::string outer = (folder / "outer").string();
  const auto load_with = [&](const std::string& name, const std::string& entry) {
    folder.write("outer/data/meta.json", c10::str("{\"", name, "\":", entry, R"(,"shape":[],"_type":""})"));
    return load(folder / "outer/data");
  };
  const std::string leaf = R"({"shape":[1],"dtype":"torch.float32"})";
  CHECK(load_with("inner", leaf).contains("inner"));
  for (const std::string& name : {std::string("../secret"), outer + "/secret", std::string("..\\u002fsecret")}) {
    CHECK_ERROR(IoError, "No such file", load_with(name, leaf));
  }
  for (const std::string& name : {std::string(".."), std::string("."), std::string("..\\u0000"), outer}) {
    CHECK_ERROR(IoError, "No such file", load_with(name, R"({"type":"TensorDict"})"));
  }
}

TEST_CASE("safetensors files from elsewhere load, nested at their dots") {
  CHECK(load(fixture("safetensors/misaligned.safetensors")).get("a").equal(at::tensor({1.F, 2.F})));
  const TensorDict weights = load(fixture("safetensors/policy_weights.safetensors"));
  const auto linear = [&](const char* name, const at::Tensor& input) {
    return at::linear(input, weights.get({name, "weight"}), weights.get({name, "bias"}));
  };
  const at::Tensor obs = load(fixture("safetensors/policy_input.safetensors")).get("obs");
  CHECK(linear("head", linear("trunk", obs).tanh())
            .allclose(load(fixture("safetensors/policy_expected.safetensors")).get({"next", "value"}), 1e-5, 1e-6));

  const TempDir folder;
  const fs::path clash =
      folder.write("clash.safetensors", safetensors(R"({"a":{"dtype":"U8","shape":[],"data_offsets":[0,1]},
      "a.b":{"dtype":"U8","shape":[],"data_offsets":[1,2]}})",
                                                    2));
  CHECK(load(clash).keys() == Keys{"a", "a.b"});
}

TEST_CASE("files of format version 1 load") {
  for (const char* name : {"record.safetensors", "record", "lazy"}) {
    CHECK(difference(load(fixture("version_1") / name), make_ids({2})) == kNothing);
  }
}

TEST_CASE("a damaged sample is refused with its file and the cause") {
  const std::vector<std::pair<std::string, std::string>> causes{
      {"memmap/bad_short_file", "obs.memmap: the file is cut short"},
      {"memmap/bad_missing_file", "step.memmap: No such file"},
      {"memmap/bad_batch", "does not start with batch size"},
      {"memmap/bad_dtype", "unsupported dtype"},
      {"safetensors/bad_short.safetensors", "cut short"},
      {"safetensors/bad_overlap.safetensors", "overlaps"},
      {"safetensors/bad_duplicate.safetensors", "appears twice"},
      {"missing", "No such file"},
      {"memmap/nested/obs.memmap", "neither"}};
  for (const auto& [name, cause] : causes) {
    CHECK_THROWS_MATCHES(load(fixture(name)), IoError,
                         Catch::Matchers::MessageMatches(ContainsSubstring(name) && ContainsSubstring(cause)));
  }
}

TEST_CASE("a header that lies is refused") {
  const TempDir folder;
  const std::string good = R"({"a":{"dtype":"F32","shape":[2],"data_offsets":[0,8]}})";
  const auto read = [&](const std::string& header, std::size_t bytes = 8) {
    return load(folder.write("file.safetensors", safetensors(header, bytes)));
  };
  CHECK(read(good).get("a").equal(at::zeros({2})));
  CHECK_ERROR(IoError, "follow the last", read(good, 9));
  CHECK_ERROR(IoError, "unused bytes", read(replaced(good, "[0,8]", "[4,12]"), 12));
  CHECK_ERROR(IoError, "do not fit", read(replaced(good, "[2]", "[3]")));
  CHECK_ERROR(IoError, "not a count", read(replaced(good, "[2]", "[-2]")));
  CHECK_ERROR(IoError, "too large", read(replaced(good, "[2]", "[2,4611686018427387905]")));
  CHECK_ERROR(IoError, "dtype", read("{\"a\":1}"));
  CHECK_ERROR(IoError, "levels deep", read(std::string(100'000, '[')));
  CHECK_ERROR(IoError, "not a safetensors file", load(folder.write("zip.safetensors", "PK\3\4 and so on")));
}

TEST_CASE("a later format version is refused by its number") {
  const TempDir folder;
  const std::string file = read_text(fixture("version_1/record.safetensors"));
  folder.write("file.safetensors", replaced(file, R"(version":"1")", R"(version":"3")"));
  CHECK_ERROR(IoError, "format version \"3\"", load(folder / "file.safetensors"));
  const std::string meta = read_text(fixture("version_1/record/meta.json"));
  folder.write("data/meta.json", replaced(meta, "version\":[1]", "version\":[2]"));
  CHECK_ERROR(IoError, "format version [2]", load(folder / "data"));
  folder.write("data/meta.json", replaced(meta, "_tensordict_cpp_version\":[1]", "_format_version\":2"));
  CHECK_ERROR(IoError, "format version 2", load(folder / "data"));
}

TEST_CASE("a lazy stack that has lost a member is refused") {
  const TempDir folder;
  for (const char* lost : {"1", "2"}) {
    save(lazy_stack(record(make_ids({3})).unbind()), folder / "data");
    tensordict::detail::remove_tree(folder / "data" / lost);
    CHECK_ERROR(IoError, "member", load(folder / "data"));
  }
}

TEST_CASE("a file cut short at any byte is refused, and one with any byte changed loads or is refused") {
  const TempDir folder;
  for (const char* name : {"file.safetensors", "data"}) save(record(make_ids({2})), folder / name);
  int files = 0;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder.path())) {
    if (entry.is_directory()) continue;
    ++files;
    const fs::path root = entry.path().extension() == ".safetensors" ? entry.path() : folder / "data";
    const std::string whole = read_text(entry.path());
    for (std::size_t size = 0; size < whole.size(); ++size) {
      CAPTURE(entry.path(), size);
      folder.write(entry.path(), whole.substr(0, size));
      REQUIRE_THROWS_AS(load(root), IoError);
      folder.write(entry.path(), std::string(whole).replace(size, 1, 1, "9-\"a\xff"[size % 5]));
      try {
        std::vector<std::string> skipped;
        load(root, {.skipped = &skipped}).clone();
      } catch (const IoError& error) {
        REQUIRE_THAT(error.what(), ContainsSubstring(root.string()));
      }
    }
    folder.write(entry.path(), whole);
  }
  CHECK(files == 8);
}

TEST_CASE("reading 256 rows of 4 GB takes little private memory") {
  if (private_kilobytes() < 0) SKIP("the system does not report RssAnon");
  constexpr std::uintmax_t kBytes = std::uintmax_t{1} << 32;
  const TempDir folder;
  // The files are sparse, so they take no time to write.
  const fs::path file = folder.write(
      "file.safetensors",
      safetensors(R"({"a":{"dtype":"F32","shape":[1048576,1024],"data_offsets":[0,4294967296]}}      )", 0));
  fs::resize_file(file, fs::file_size(file) + kBytes);
  folder.write("data/meta.json", R"({"a":{"shape":[1048576,1024],"dtype":"torch.float32"},"shape":[],"_type":""})");
  fs::resize_file(folder.write("data/a.memmap", ""), kBytes);
  for (const fs::path& path : {file, folder / "data"}) {
    const int64_t before = private_kilobytes();
    const TensorDict td = load(path).set_batch_size({1 << 20});
    const TensorDict rows = td.index({make_ids({256}, 0) * 4093});
    const int64_t added = private_kilobytes() - before;
    CHECK(added < 10'000);
    CHECK(rows.get("a").equal(at::zeros({256, 1024})));
  }
}

}  // namespace tensordict::testing::load_test
