// Other processes and other devices.

#include <tensordict/core/io.h>

#include <torch/cuda.h>

#include <sys/wait.h>
#include <unistd.h>

#include "core/kinds.h"
#include "support/errors.h"

namespace tensordict::testing::memory_test {

namespace {

/// Forks, runs `change` here, and only then runs `child` there. Returns whether `child` gave true.
bool in_second_process(const std::function<void()>& change, const std::function<bool()>& child) {
  std::array<int, 2> ends{};
  REQUIRE(pipe(ends.data()) == 0);
  const pid_t pid = fork();
  REQUIRE(pid >= 0);
  if (pid == 0) {
    close(ends[1]);
    char none = 0;
    try {
      _exit(read(ends[0], &none, 1) == 0 && child() ? 0 : 1);
    } catch (...) {
      _exit(2);
    }
  }
  change();
  for (const int end : ends) close(end);
  int status = -1;
  return waitpid(pid, &status, 0) == pid && status == 0;
}

at::Tensor ids(at::IntArrayRef numbers) { return at::tensor(numbers, at::kLong); }

}  // namespace

TEST_CASE("two processes see each other's writes after share_memory_ or memmap_") {
  for (const std::string_view variant : {"plain", "lazy first"}) {
    for (const bool mapped : {false, true}) {
      CAPTURE(variant, mapped);
      const TempDir folder;
      Subject subject = make_subject(variant, ids({2, 3, 4}), Layout::Strided);
      TensorDict& td = mapped ? subject.td.memmap_(folder / "data") : subject.td.share_memory_();
      CHECK_THROWS_AS(td.set("new", ids({0, 0, 0})), LockedError);
      const auto change = [&] {
        if (!mapped) td.share_memory_();  // A second call must not cut the other process off.
        td[0] = record(ids({7})[0]);
      };
      CHECK(in_second_process(change, [&] {
        TensorDict own = mapped ? load(folder / "data", {.write_through = true}) : td;
        const bool saw_change = difference(own, ids({7, 3, 4})).empty();
        own[2] = record(ids({9})[0]);
        return saw_change;
      }));
      CHECK(difference(subject.behind(), ids({7, 3, 9})) == kNothing);
    }
  }
}

TEST_CASE("a tensordict that cannot move its leaves says why, and stays as it was") {
  const TempDir folder;
  TensorDict td({{"a", at::zeros({2})}, {"w", at::zeros({2}).requires_grad_()}}, {2});
  CHECK_ERROR(TypeError, "detach", td.share_memory_());
  CHECK_ERROR(TypeError, "cpu()", td.detach().to("meta").memmap_(folder / "data"));
  CHECK_ERROR(TypeError, "Sub", td.sub({0}).share_memory_());
  CHECK_FALSE(td.is_locked());
  CHECK(std::filesystem::is_empty(folder.path()));
}

TEST_CASE("a tensordict with a device moves whatever is set in it") {
  TensorDict td = record(make_ids({3})).to("meta");
  td.set("a", at::zeros({3})).set("child", record(make_ids({3})));
  td.get_tensordict("next").set("b", at::zeros({3}));
  td[ids({0, 2})] = record(make_ids({2}));
  const TensorDict joined = cat({td, td.index({ids({1, 1})})});
  CHECK(joined.device() == at::Device(at::kMeta));
  for (const Value& value : joined.values(Scope::Leaves))
    CHECK((value.tensor().is_meta() && value.tensor().size(0) == 5));

  TensorDict here({}, {3}, at::kCPU);
  CHECK_ERROR(TypeError, "no values", td.cpu());
  CHECK_ERROR(TypeError, "no values", here.set("a", td.get("a")));
  CHECK_ERROR(TypeError, "meta", stack({td.select({"id"}), record(make_ids({3})).select({"id"})}));
  CHECK(here.is_empty());
}

TEST_CASE("a cast changes floating-point leaves only") {
  const TensorDict td = record(make_ids({3}));
  const TensorDict cast = td.to(at::kBFloat16);
  CHECK(cast.get("x").scalar_type() == at::kBFloat16);
  CHECK(cast.get("id").is_same(td.get("id")));
  CHECK_THROWS_AS(td.to(at::kLong), TypeError);
}

TEST_CASE("a GPU that is not there is a TypeError") {
  const TensorDict td = record(make_ids({3}));
  CHECK_ERROR(TypeError, "GPU", td.to("cuda:100"));
  CHECK_ERROR(TypeError, "GPU", TensorDict({}, {3}, at::Device("cuda:100")));
  if (!torch::cuda::is_available()) CHECK_ERROR(TypeError, "GPU", td.pin_memory());
}

TEST_CASE("rows are read and written on a GPU as on the CPU") {
  if (!torch::cuda::is_available()) SKIP("there is no GPU");
  const TensorDict pinned = record(ids({2, 3, 4})).pin_memory();
  CHECK(pinned.get("x").is_pinned());
  TensorDict td = pinned.cuda();
  CHECK(td.get({"next", "odd"}).is_cuda());
  td[ids({0, 0}).cuda()] = record(ids({8, 9}));
  td.masked_fill_(td.get("id").eq(4), 1);
  CHECK(difference(stack({td, td}).index({1, ids({2, 1, 0})}).cpu(), ids({1, 3, 9})) == kNothing);
}

}  // namespace tensordict::testing::memory_test
