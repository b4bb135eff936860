// Writing files: what comes back, and what is left when a save fails.

#include <tensordict/core/io.h>
#include <tensordict/core/io/files.h>
#include <tensordict/core/support/dtype.h>

#include <c10/util/ScopeExit.h>
#include <catch2/generators/catch_generators.hpp>

#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <thread>

#include "core/kinds.h"
#include "support/errors.h"

namespace tensordict::testing::save_test {

namespace fs = std::filesystem;

#define EACH_FORMAT GENERATE(as<std::string>(), "data.safetensors", "data")

namespace {

std::ptrdiff_t count_entries(const TempDir& folder) { return std::distance(fs::directory_iterator(folder.path()), {}); }

/// Makes the given step of saving, counted from 0, call `fault` for as long as the result lives.
auto at_step(int step, const std::function<int()>& fault) {
  tensordict::detail::save_fault = [step, fault](std::string_view) mutable { return step-- == 0 ? fault() : 0; };
  return c10::make_scope_exit([] { tensordict::detail::save_fault = nullptr; });
}

}  // namespace

TEST_CASE("empty tensors, scalars, empty children and strided tensors come back in order") {
  const TempDir folder;
  const fs::path path = folder / EACH_FORMAT;
  const at::Tensor complex = at::complex(at::ones({2}), at::ones({2}));
  const TensorDict td({{"none", at::zeros({0, 3})},
                       {"byte", at::ones({}, at::kByte)},
                       {"child", TensorDict({}, {4, 0})},
                       {"transposed", make_ids({2, 3}).t()},
                       {"expanded", at::ones({1}).expand({5})},
                       {"conjugate", complex.conj()},
                       {"weight", at::ones({2}).requires_grad_()}},
                      {});
  for (const TensorDict& saved : {td, td.empty()}) {
    save(saved, path);
    CHECK(equal(load(path), saved));
    CHECK(load(path).keys() == saved.keys());
  }
}

TEST_CASE("every dtype comes back bit for bit, or is refused") {
  const TempDir folder;
  const fs::path path = folder / EACH_FORMAT;
  for (const std::string& name : tensordict::detail::dtype_names()) {
    const at::Tensor bytes = make_ids({32}).mul(37).remainder(name == "bool" ? 2 : 256).to(at::kByte);
    const TensorDict td({{"a", bytes.view(*tensordict::detail::parse_dtype(name))}}, {});
    if (name == "complex128" && path.has_extension()) {
      CHECK_ERROR(TypeError, "complex128", save(td, path));
      continue;
    }
    save(td, path);
    CHECK(load(path).get("a").dtype() == td.get("a").dtype());
    CHECK(load(path).get("a").view(at::kByte).equal(bytes));
  }
}

TEST_CASE("awkward keys come back, or are refused before anything is written") {
  const std::string name = EACH_FORMAT;
  const std::vector<std::string> refused_in_folders{"shape", "device", "_type", "A", std::string(300, 'k')};
  std::vector<std::string> keys{"meta.json", "__metadata__", "a/b",  "a.b",   "..",     ".",
                                "../up",     "%2F",          "type", "a.b#2", "\"\n\\", std::string("a\0b", 3)};
  keys.insert(keys.end(), refused_in_folders.begin(), refused_in_folders.end());
  for (const std::string& key : keys) {
    for (const bool nested : {false, true}) {
      CAPTURE(name, key, nested);
      const TempDir folder;
      TensorDict td({{{"a", "b"}, at::zeros({2})}}, {2});
      td.set(nested ? Key(key) / key : Key(key), at::ones({2}));
      // A tensor's file has a suffix, and a child's folder has none.
      const bool clashes = key == "A" || key == "meta.json" ? nested : std::ranges::count(refused_in_folders, key) > 0;
      if (name == "data" && clashes) {
        CHECK_ERROR(IoError, "save as .safetensors", save(td, folder / name));
        CHECK(count_entries(folder) == 0);
      } else {
        save(td, folder / name);
        CHECK(equal(load(folder / name), td));
        CHECK(count_entries(folder) == 1);
      }
    }
  }
  const TempDir folder;
  CHECK_ERROR(IoError, "UTF-8", save(TensorDict({{"\xff", at::zeros({})}}, {}), folder / name));
  CHECK(count_entries(folder) == 0);
}

TEST_CASE("changing a loaded tensor changes the file only if asked to") {
  const TempDir folder;
  const fs::path path = folder / EACH_FORMAT;
  save(record(make_ids({2})), path);
  load(path).zero_();
  CHECK(difference(load(path), make_ids({2})) == kNothing);
  CHECK(load(path, {.write_through = true}).zero_().is_locked());
  CHECK(difference(load(path), at::zeros({2}, at::kLong)) == kNothing);
}

TEST_CASE("a save leaves nothing of the one before, whose loaded tensors stay whole") {
  const TempDir folder;
  const fs::path path = folder / EACH_FORMAT;
  save(lazy_stack(record(make_ids({3})).unbind()), path);
  const TensorDict old = load(path);
  save(lazy_stack(record(make_ids({2}, 7)).unbind()), path);
  CHECK(difference(load(path), make_ids({2}, 7)) == kNothing);
  save(load(path).select({"id"}), path);
  CHECK(load(path).keys() == Keys{"id"});
  CHECK(difference(old, make_ids({3})) == kNothing);
  CHECK(count_entries(folder) == 1);
}

TEST_CASE("a save never replaces other files") {
  const TempDir folder;
  const TensorDict td = record(make_ids({2}));
  save(td, folder / "data");
  for (const char* other : {"data/next/notes.txt", "work/meta.json", "folder.safetensors/notes.txt", "text"}) {
    folder.write(other, "{}");
    CHECK_THROWS_AS(save(td, folder / *fs::path(other).begin()), IoError);
    CHECK(read_text(folder / other) == "{}");
  }
  CHECK(count_entries(folder) == 4);
}

TEST_CASE("a failure at any step of a save leaves the earlier one whole") {
  const TempDir folder;
  const fs::path path = folder / EACH_FORMAT;
  const int code = GENERATE(ENOSPC, EIO);
  const bool through_saved = GENERATE(false, true);
  TensorDict saved = record(make_ids({2})).to_saved(path);
  const TensorDict newer = record(make_ids({2}, 7));
  int step = 0;
  for (;; ++step) {
    const auto fault = at_step(step, [&] { return code; });
    try {
      through_saved ? static_cast<void>(saved.update(newer)) : save(newer, path);
      break;
    } catch (const IoError& error) {
      CHECK_THAT(error.what(), Catch::Matchers::ContainsSubstring(std::generic_category().message(code)));
      CHECK_THAT(error.what(), Catch::Matchers::ContainsSubstring(path.string()));
    }
    CHECK(difference(load(path), make_ids({2})) == kNothing);
    CHECK(difference(saved, make_ids({2})) == kNothing);
    CHECK(count_entries(folder) == 1);
  }
  CHECK(step >= 8);
  CHECK(equal(saved, newer));
}

TEST_CASE("a process killed at any step of a save leaves the earlier one, and the next save tidies up") {
  const TempDir folder;
  const fs::path path = folder / EACH_FORMAT;
  const TensorDict newer = record(make_ids({3}, 7));
  save(record(make_ids({2})), path);
  int step = 0;
  for (;; ++step) {
    const pid_t pid = fork();
    REQUIRE(pid >= 0);
    if (pid == 0) {
      const auto leave = c10::make_scope_exit([] { _exit(0); });
      const auto fault = at_step(step, [] { return std::raise(SIGKILL); });
      save(newer, path);
    }
    int status = 0;
    REQUIRE(waitpid(pid, &status, 0) == pid);
    if (!WIFSIGNALED(status)) break;
    REQUIRE(difference(load(path), make_ids({2})) == kNothing);
  }
  CHECK(step >= 8);
  CHECK(equal(load(path), newer));
  CHECK(count_entries(folder) == 1);
}

TEST_CASE("a reader beside a writer sees all of one save") {
  const TempDir folder;
  const fs::path path = folder / EACH_FORMAT;
  save(record(make_ids({2})), path);
  std::atomic<bool> done = false;
  const std::jthread writer([&] {
    for (int64_t first = 3; first < 60; ++first) save(record(make_ids({2}, first)), path);
    done = true;
  });
  do {
    const TensorDict td = load(path);
    REQUIRE(difference(td, td.get("id")) == kNothing);
  } while (!done);
}

TEST_CASE("a Saved tensordict rewrites its file once for an update, and sees the saves of others") {
  const TempDir folder;
  const fs::path path = folder / EACH_FORMAT;
  TensorDict saved = record(make_ids({2})).to_saved(path);
  int swaps = 0;
  tensordict::detail::save_fault = [&](std::string_view step) {
    swaps += step == "replace" ? 1 : 0;
    return 0;
  };
  const auto reset = c10::make_scope_exit([] { tensordict::detail::save_fault = nullptr; });
  saved.update(record(make_ids({2}, 5)));
  CHECK(swaps == 1);
  saved.get("id").zero_();
  CHECK(difference(saved, make_ids({2}, 5)) == kNothing);
  save(record(make_ids({2}, 9)), path);
  CHECK(difference(saved, make_ids({2}, 9)) == kNothing);
  save(record(make_ids({3})), path);
  CHECK_ERROR(ShapeError, "changed its batch size", saved.get("id"));
}

TEST_CASE("removing a folder leaves what its links lead to") {
  const TempDir dir;
  const fs::path kept = dir.write("kept/file", "text");
  dir.write("old/inner/file", "text");
  fs::create_directory_symlink(dir / "kept", dir / "old/inner/link");
  fs::create_directory_symlink(dir / "kept", dir / "link");
  for (const char* name : {"old", "link", "missing"}) {
    tensordict::detail::remove_tree(dir / name);
    CHECK_FALSE(fs::exists(dir / name));
  }
  CHECK(read_text(kept) == "text");
}

}  // namespace tensordict::testing::save_test
