// What the manual promises of threads. The `thread` preset runs these under ThreadSanitizer.

#include <tensordict/core/io.h>
#include <tensordict/core/tree.h>

#include <catch2/generators/catch_generators.hpp>

#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <future>

#include "core/kinds.h"
#include "support/errors.h"

namespace tensordict::testing::threads_test {

#define EACH_FORMAT GENERATE(as<std::string>(), "data.safetensors", "data")

namespace {

/// Runs `work(0)` to `work(count - 1)` at once, and rethrows their errors. Threads that are stuck cannot be joined.
void in_threads(int64_t count, const std::function<void(int64_t)>& work) {
  std::vector<std::future<void>> running;
  running.reserve(count);
  for (int64_t i = 0; i < count; ++i) running.push_back(std::async(std::launch::async, work, i));
  for (std::future<void>& thread : running) {
    if (thread.wait_for(std::chrono::minutes(1)) != std::future_status::ready) {
      FAIL_CHECK("the threads are deadlocked");
      std::abort();
    }
  }
  for (std::future<void>& thread : running) thread.get();
}

}  // namespace

TEST_CASE("threads read every kind at once") {
  const at::Tensor wanted = make_ids({4, 2}) + kSort * make_ids({2}, 0);
  for (const std::string_view variant : kVariants) {
    for (const Layout layout : {Layout::Nested, Layout::OwnKeys}) {
      if (!can_hold(variant, layout)) continue;
      CAPTURE(variant, layout);
      const Subject subject = make_subject(variant, wanted, layout);
      std::vector<std::string> differences(4);
      in_threads(4, [&](int64_t row) {
        differences[row] =
            difference(subject.td, wanted, layout) + difference(subject.td.index({row}), wanted[row], layout);
      });
      CHECK(differences == std::vector<std::string>(4));
    }
  }
}

TEST_CASE("threads write separate rows of every kind at once") {
  constexpr int64_t kThreads = 4;
  const at::Tensor wanted = make_ids({24});
  const TensorDict source = record(wanted);
  for (const std::string_view variant : kVariants) {
    CAPTURE(variant);
    const Subject subject = make_subject(variant, at::zeros_like(wanted), Layout::Nested);
    in_threads(kThreads, [&](int64_t first) {
      for (int64_t i = first; i < wanted.size(0); i += 2 * kThreads) {
        const at::Tensor pick = make_ids({1}, i + kThreads);
        subject.td[i] = source[i];
        subject.td[pick] = source[pick];
      }
    });
    CHECK(difference(subject.behind(), wanted) == kNothing);
  }
}

TEST_CASE("threads read a tree and write separate nodes at once") {
  constexpr int64_t kThreads = 4;
  const auto value = [](int64_t number) { return TensorDict({{"n", at::full({}, number, at::kLong)}}, {}); };
  Tree tree(value(7), kThreads + 1);
  const at::Tensor ids = tree.add_children(tree.root().id(), make_ids({kThreads}, 0), value(0));
  std::vector<int64_t> sums(kThreads);
  in_threads(kThreads, [&](int64_t i) {
    const at::Tensor own = ids.slice(0, i, i + 1);
    for (int round = 0; round < 20; ++round) {
      tree.scatter_(own, value(i)).scatter_add_(own, value(10));
      sums[i] = tree.gather_paths(own).values.get("n").sum().item<int64_t>() + tree.leaves().numel();
      tree.root().child(std::to_string(i)).set("n", at::full({}, -i, at::kLong));
    }
  });
  CHECK(sums == std::vector<int64_t>{21, 22, 23, 24});
  CHECK(tree.gather(ids).get("n").equal(-make_ids({kThreads}, 0)));
}

TEST_CASE("two Saved handles on one file lose no write") {
  const TempDir folder;
  const std::string name = EACH_FORMAT;
  std::filesystem::create_directory_symlink(folder.path(), folder / "link");
  const at::Tensor wanted = make_ids({24});
  const TensorDict zeros = record(at::zeros_like(wanted), Layout::Flat);
  const std::vector<TensorDict> handles{zeros.to_saved(folder / name), zeros.to_saved(folder / "link" / name)};
  const auto write_half = [&](int64_t first) {
    for (int64_t i = first; i < wanted.size(0); i += 2) handles[first][i] = record(wanted[i], Layout::Flat);
  };
  SECTION("from two threads") { in_threads(2, write_half); }
  SECTION("from two processes") {
    const pid_t pid = fork();
    REQUIRE(pid >= 0);
    if (pid == 0) {
      try {
        write_half(1);
      } catch (...) {
        _exit(1);
      }
      _exit(0);
    }
    write_half(0);
    int status = -1;
    CHECK((waitpid(pid, &status, 0) == pid && status == 0));
  }
  SECTION("in one operation") {
    using at::indexing::Slice;
    lazy_stack({handles[0].sub({Slice(0, 12)}), handles[1].sub({Slice(12)})})
        .update_(record(wanted.view({2, 12}), Layout::Flat));
  }
  CHECK(difference(load(folder / name), wanted, Layout::Flat) == kNothing);
}

TEST_CASE("threads that reach two Saved files in opposite orders both finish") {
  const TempDir folder;
  const TensorDict zeros({{"x", at::zeros({2})}}, {2});
  const std::vector<TensorDict> files{zeros.to_saved(folder / "a.safetensors"),
                                      zeros.to_saved(folder / "b.safetensors")};
  SECTION("through lazy stacks") {
    in_threads(2, [&](int64_t i) {
      for (int round = 0; round < 50; ++round) lazy_stack({files[i], files[1 - i]}).fill_(i + 1);
    });
    CHECK(files[0].get("x").equal(files[1].get("x")));
    CHECK(files[0].get("x").gt(0).all().item<bool>());
  }
  SECTION("each copying the other") {
    for (TensorDict file : files) file.set("y", at::zeros({2}));
    in_threads(2, [&](int64_t i) {
      for (int round = 0; round < 50; ++round) TensorDict(files[i]).update_(files[1 - i]);
    });
    CHECK(files[0].get("x").equal(at::zeros({2})));
  }
}

}  // namespace tensordict::testing::threads_test
