// A failure at any step loses no finished step and no line of the log, and the run then ends as an unbroken one.

#include <tensordict/core/io/files.h>
#include <tensordict/models/runs.h>

#include <c10/util/ScopeExit.h>
#include <torch/nn/modules/batchnorm.h>

#include <sys/resource.h>

#include <csignal>

#include "models/data_kinds.h"
#include "models/training.h"

namespace tensordict::testing::failures_test {

namespace fs = std::filesystem;

namespace {

/// Goes off once, at the call that it is set to.
struct Fuse {
  bool blows() {
    if (calls <= 0) return false;
    return --calls == 0;
  }
  int64_t calls = 0;
};

/// Reads its batches in turn, from a position that is its state.
class Cursor : public DataSource {
 public:
  Cursor(std::shared_ptr<DataSource> inner, Fuse& fuse) : inner_(std::move(inner)), fuse_(&fuse) {}
  Specs specs() const override { return inner_->specs(); }
  TensorDict sample(int64_t count, at::Generator& generator) override {
    generator.set_current_seed(position_.add_(1).item<int64_t>());
    if (fuse_->blows()) throw std::runtime_error("injected");
    return inner_->sample(count, generator);
  }
  TensorDict state() const override { return TensorDict({{"position", position_}}, {}); }
  void load_state(const TensorDict& state) override { position_.copy_(state.get("position")); }

 private:
  std::shared_ptr<DataSource> inner_;
  Fuse* fuse_;
  at::Tensor position_ = at::zeros({}, at::kLong);
};

/// Batch norm of some of the numbers that it is given, which may fail once that has seen them.
class Brittle : public TensorDictModule {
 public:
  Brittle(const Keys& in_keys, Fuse& throws, Fuse& ruins)
      : TensorDictModule(in_keys, {"term"}), throws_(&throws), ruins_(&ruins) {}

 private:
  void compute(TensorDict& td) override {
    const at::Tensor x = td.get(in_keys()[0]).to(at::kFloat).reshape({td.size(0), -1}).mean(1).sin();
    const at::Tensor y = at::dropout(norm_(at::stack({x, x.square()}, 1).unsqueeze(1)), 0.2, is_training());
    if (is_training() && throws_->blows()) throw std::runtime_error("injected");
    td.set("term", (y - 1).square() * (is_training() && ruins_->blows() ? NAN : 1));
  }

  torch::nn::BatchNorm1d norm_ = register_module("norm", torch::nn::BatchNorm1d(1));
  Fuse* throws_;
  Fuse* ruins_;
};

/// While it lives, no file grows past `bytes`.
auto limit_files(std::uintmax_t bytes) {
  rlimit before{};
  getrlimit(RLIMIT_FSIZE, &before);
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  const rlimit limit{bytes, before.rlim_max};
  setrlimit(RLIMIT_FSIZE, &limit);
  return c10::make_scope_exit([before, handler] {
    setrlimit(RLIMIT_FSIZE, &before);
    std::signal(SIGXFSZ, handler);
  });
}

void check_same_end(const fs::path& run, const fs::path& whole) {
  CHECK(equal(load(run / "checkpoint.safetensors"), load(whole / "checkpoint.safetensors")));
  const History logged = read_run(run).history;
  for (const auto& [name, curve] : read_run(whole).history) {
    INFO(name);
    CHECK(std::ranges::equal(logged.at(name), curve, [&](const CurvePoint& a, const CurvePoint& b) {
      return a.step == b.step && (a.value == b.value || name == "step_ms");
    }));
  }
}

}  // namespace

TEST_CASE("a failure in the model, the data or a write loses no step, in any type of data") {
  constexpr int64_t kSteps = 9;
  const TempDir dir;
  Fuse throws, ruins, draws, writes;
  Registry registry = Registry::builtin();
  registry.add_module("brittle", [&](const ModuleConfig& config) {
    return std::make_shared<Brittle>(config.in_keys(), throws, ruins);
  });
  registry.add_data("cursor", [&](const Config& config) {
    return std::make_shared<Cursor>(registry.make<DataSource>({config.child("of")}), draws);
  });
  const auto restore = c10::make_scope_exit([] { tensordict::detail::save_fault = nullptr; });
  tensordict::detail::save_fault = [&](std::string_view) { return writes.blows() ? ENOSPC : 0; };

  std::mt19937 random(0);
  std::vector<DataKind> kinds = data_kinds(dir, 0);
  kinds.push_back({"type: tree, game: {rows: 2, columns: 2, k: 2}, sample: paths", "board", {}});
  const std::array fuses{&throws, &ruins, &draws, &writes};
  std::size_t turn = 0;
  for (const DataKind& kind : kinds) {
    // Each type of data has two kinds or more, which between them meet every failure.
    const bool is_alone = kind.data.starts_with("type: text") || kind.data.starts_with("type: pairs");
    for (int time = 0; time < (is_alone ? 4 : 2); ++time) {
      Fuse* const fuse = fuses[turn++ % fuses.size()];
      // The accuracy of pairs needs a decoder.
      const bool is_wrapped = fuse == &draws || kind.data.starts_with("type: pairs");
      const auto config = dir.write(
          "c.yaml", c10::str("data: {", is_wrapped ? "type: cursor, of: {" + kind.data + "}" : kind.data,
                             "}\nmodel: {type: brittle, in_keys: [", kind.input.str(), "]}\n",
                             "loss: {type: mean, in_keys: [term]}\n",
                             "train: {batch_size: 8, eval_every: 3, checkpoint_every: 4, steps: ", kSteps, "}"));
      const auto start = [&](const char* name) { return Recipe(config, {}, registry).trainer({dir / name, true}); };
      for (const char* name : {"whole", "run"}) tensordict::detail::remove_tree(dir / name);
      start("whole").run();

      const int64_t finished = 1 + static_cast<int64_t>(random() % (kSteps - 1));
      const bool goes_on_in_place = random() % 2 == 0;
      CAPTURE(kind.data, fuse == &throws, fuse == &ruins, fuse == &draws, finished, goes_on_in_place);
      Trainer broken = start("run");
      while (broken.steps_done() < finished) broken.step();
      fuse->calls = 1;
      CHECK_THROWS(broken.run());
      CHECK(fuse->calls == 0);
      CHECK(start("run").steps_done() == broken.steps_done());
      goes_on_in_place ? broken.run() : start("run").run();
      check_same_end(dir / "run", dir / "whole");
    }
  }
}

TEST_CASE_METHOD(Regression, "after a write of the log has failed, a resumed run misses no line") {
  const auto start = [&](const std::string& name) {
    return trainer({.steps = 110, .eval_every = 2, .out = dir / name, .resume = true});
  };
  start("whole").run();
  // The limits fall into the lines of steps, and into what evaluations add to them.
  for (std::uintmax_t limit = 9000; limit < 9000 + 280; limit += 40) {
    CAPTURE(limit);
    const std::string name = std::to_string(limit);
    Trainer broken = start(name);
    {
      const auto limited = limit_files(limit);
      CHECK_ERROR(IoError, "metrics.jsonl", broken.run());
      CHECK_ERROR(IoError, "metrics.jsonl", broken.run(until(broken.steps_done() + 2)));
    }
    CHECK(start(name).steps_done() == broken.steps_done());
    limit % 80 == 0 ? broken.run() : start(name).run();
    check_same_end(dir / name, dir / "whole");
  }
}

}  // namespace tensordict::testing::failures_test
