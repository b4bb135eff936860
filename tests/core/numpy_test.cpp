#include <tensordict/core/io.h>
#include <tensordict/core/numpy.h>
#include <tensordict/core/ops.h>

#include <random>

#include "support/errors.h"
#include "support/files.h"
#include "support/libzip.h"

namespace tensordict::numpy_test {

using tensordict::testing::read_text;
using tensordict::testing::TempDir;
using tensordict::testing::WithLibzip;
namespace fs = std::filesystem;

namespace {

const fs::path kFiles = "tests/fixtures/numpy";

at::Tensor grid() { return at::arange(6).view({2, 3}); }

}  // namespace

TEST_CASE("an .npy file is one entry under the file's name, in either order of dimensions and bytes") {
  CHECK(equal(load(kFiles / "grid.npy"), TensorDict({{"grid", grid().to(at::kFloat)}}, {})));
  CHECK(load(kFiles / "swapped.npy").get("swapped").equal(at::complex(grid() * 1.F, grid() * 2.F)));
  CHECK_ERROR(IoError, "pickled objects", load(kFiles / "objects.npy"));
  CHECK_ERROR(IoError, "cannot be written through", load(kFiles / "grid.npy", {.write_through = true}));
}

TEST_CASE_METHOD(WithLibzip, "an .npz file gives its arrays of numbers and texts, and names the others") {
  std::vector<std::string> skipped;
  CHECK(
      equal(load(kFiles / "mixed.npz", {.skipped = &skipped}), TensorDict({{{"next", "obs"}, grid().t().to(at::kShort)},
                                                                           {"done", at::arange(2).eq(0)},
                                                                           {"one", at::scalar_tensor(7, at::kDouble)},
                                                                           {"none", at::zeros({0, 3}, at::kByte)},
                                                                           {"names", Texts({"a", "b"})}},
                                                                          {})));
  CHECK(skipped == std::vector<std::string>{"objects", "records"});
}

TEST_CASE_METHOD(WithLibzip, "save_npz keeps keys, values and the batch size, or the earlier file") {
  const TensorDict td(
      {{"größe", at::randn({3, 2}).t()}, {{"next", "minus"}, at::_neg_view(grid())}, {"none", at::zeros({2, 0})}}, {2});
  save_npz(td, dir / "a.npz");
  CHECK_ERROR(TypeError, "\"größe\" is bfloat16", save_npz(td.to(at::kBFloat16), dir / "a.npz"));
  CHECK_THROWS_AS(save_npz(lazy_stack({td, td.exclude({"none"})}), dir / "a.npz"), Error);
  CHECK(equal(load(dir / "a.npz"), td));
  CHECK(std::distance(fs::directory_iterator(dir.path()), {}) == 1);
}

TEST_CASE_METHOD(WithLibzip, "a name with a dot comes back from an .npz file as it was") {
  TensorDict td({}, {2});
  td.set("a.b", at::zeros({2})).set(Key{"c", "d.e", "f"}, at::ones({2})).set(Key{"g", "h"}, at::ones({2, 3}));
  save_npz(td, dir / "dots.npz");
  const TensorDict read = load(dir / "dots.npz");
  CHECK(read.keys(Scope::Leaves) == td.keys(Scope::Leaves));
  CHECK(equal(read, td));
}

TEST_CASE_METHOD(WithLibzip, "the names of dimensions come back from an .npz file") {
  TensorDict td({{"a.b", at::zeros({2, 3, 1})}}, {2, 3, 1});
  td.set_names({"größe dots=", "", " dims=\""});
  save_npz(td, dir / "named.npz");
  CHECK(load(dir / "named.npz").names() == td.names());
  CHECK(equal(load(dir / "named.npz"), td));
}

TEST_CASE_METHOD(WithLibzip, "a damaged NumPy file is refused by its name, or loads") {
  CHECK_ERROR(IoError, "cut short", load(dir.write("a.npy", read_text(kFiles / "grid.npy").substr(0, 140))));
  CHECK_ERROR(IoError, "not a NumPy array", load(dir.write("a.npy", "")));
  save_npz(TensorDict({{"a", at::full({100}, 'x', at::kByte)}}, {}), dir / "a.npz");
  std::string changed = read_text(dir / "a.npz");
  changed[changed.find("xxx")] = 'y';
  CHECK_ERROR(IoError, "CRC", load(dir.write("a.npz", changed)));

  std::mt19937 random(0);
  for (const std::string name : {"grid.npy", "swapped.npy", "mixed.npz"}) {
    for (int trial = 0; trial < 300; ++trial) {
      std::string bytes = read_text(kFiles / name);
      bytes[random() % bytes.size()] = "\0\xFF(),'9-"[random() % 8];
      try {
        std::vector<std::string> skipped;
        load(dir.write(name, bytes), {.skipped = &skipped}).clone();
      } catch (const Error& error) {
        REQUIRE_THAT(error.what(), Catch::Matchers::ContainsSubstring(name));
      }
    }
  }
}

TEST_CASE("a folder is a memmap folder whatever its name ends in") {
  const TempDir dir;
  const TensorDict td({{"a", grid()}}, {2});
  for (const char* name : {"x.npy", "x.npz", "x.safetensors"}) {
    save(td, dir / "x");
    fs::rename(dir / "x", dir / name);
    CHECK(equal(load(dir / name), td));
  }
}

TEST_CASE("a pickle's message says how to export it") {
  const TempDir dir;
  CHECK_ERROR(IoError, "save_file(", load(dir.write("policy.pt", "PK\3\4")));
  CHECK_ERROR(IoError, "save_file(", load(dir.write("old.bin", "\x80\2}")));
}

}  // namespace tensordict::numpy_test
