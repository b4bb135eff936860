// Stacked frames: showing them, replaying them and saving them.

#include <tensordict/core/io/files.h>
#include <tensordict/core/ops.h>
#include <tensordict/models/model/weights/checkpoint.h>
#include <tensordict/models/recipe.h>

#include <catch2/generators/catch_generators.hpp>

#include "acting.h"
#include "support/errors.h"

namespace tensordict::frames_test {
namespace {

namespace fs = std::filesystem;
using at::indexing::Slice;

/// Shows a number that counts up from 10 times its instance, in a small entry and in a picture. An episode of instance
/// i has i + 2 steps. Of two agents, the second joins after the first step.
class Screen : public rl::Environment {
 public:
  explicit Screen(int64_t count, int64_t agents = 0, int64_t side = 2)
      : Environment(count,
                    {{{"obs", "number"}, {.shape = {1}}},
                     {{"obs", "picture"}, {.shape = {side, side}, .dtype = at::kByte}},
                     {"legal", {.shape = {2}, .dtype = at::kBool}}},
                    {.choices = 2}, agents),
        side_(side),
        times_(at::zeros({count}, at::kLong)) {}

  TensorDict reset(std::span<const rl::Start> starts) override {
    for (const rl::Start& start : starts) times_[start.instance] = 0;
    return show();
  }
  TensorDict step(const TensorDict& /*td*/) override {
    times_ += 1;
    return show();
  }
  at::Tensor render(int64_t instance) override { return at::full({1, 1, 3}, instance, at::kByte); }
  double pictures_per_second() const override { return 7; }
  TensorDict state() const override { return TensorDict({{"times", times_}}, {}); }
  bool load_state(const TensorDict& state) override {
    times_ = state.get("times").clone();
    return true;
  }

 private:
  TensorDict show() const {
    const at::Tensor number = times_ + 10 * at::arange(count());
    const at::Tensor over = times_ >= at::arange(count()) + 2;
    TensorDict shown({{{"obs", "number"}, number.to(at::kFloat).unsqueeze(1)},
                      {{"obs", "picture"}, number.to(at::kByte).view({-1, 1, 1}).expand({-1, side_, side_})},
                      {"legal", at::ones({count(), 2}, at::kBool)},
                      {"reward", at::ones({count()})},
                      {"terminated", over},
                      {"truncated", at::zeros_like(over)}},
                     {count()});
    if (agents() == 0) return shown;
    return stack({shown.copy().set("active", ~over), shown.copy().set("active", ~over & (times_ > 0))}, 1).contiguous();
  }

  int64_t side_;
  at::Tensor times_;
};

Registry with_screens() {
  Registry registry = Registry::builtin();
  registry.add<rl::Environment>(
      "screen", [](const Config& config) { return std::make_shared<Screen>(3, 0, config.get_count("side", 2)); });
  registry.add<rl::Environment>(
      "film", [](const Config& config) { return std::make_shared<Screen>(config.get_count("frames")); });
  return registry;
}

std::vector<float> numbers(const at::Tensor& tensor) {
  const at::Tensor all = tensor.to(at::kFloat).contiguous();
  return {all.data_ptr<float>(), all.data_ptr<float>() + all.numel()};
}

/// Steps whose observations are stacks of labels, too small to be kept as frames.
class LabelledSteps {
 public:
  /// `ending` is the chance that an episode ends, and `slipping` that a label is not what the stack's order says.
  LabelledSteps(int64_t streams, int64_t frames, double ending, double slipping)
      : stacks_(at::zeros({streams, frames}, at::kLong)), ending_(ending), slipping_(slipping) {}

  TensorDict take(int64_t length) {
    const int64_t streams = stacks_.size(0);
    const auto slip = [&](const at::Tensor& labels) {
      return at::where(at::rand(labels.sizes()) < slipping_, at::randint_like(labels, kLabels), labels);
    };
    std::vector<TensorDict> steps;
    for (int64_t time = 0; time < length; ++time) {
      const at::Tensor obs = slip(stacks_);
      const at::Tensor next = slip(at::cat({obs.slice(1, 1), at::randint(kLabels, {streams, 1}, at::kLong)}, 1));
      const at::Tensor done = at::rand({streams}) < ending_;
      steps.push_back(TensorDict({{{"obs", "picture"}, obs},
                                  {"ballast", at::rand({streams, 1}).expand({-1, 8192})},
                                  {{"next", "obs", "picture"}, next},
                                  {{"next", "reward"}, at::rand({streams})},
                                  {{"next", "terminated"}, done & (at::rand({streams}) < 0.5)},
                                  {{"next", "done"}, done}},
                                 {streams}));
      stacks_ = at::where(done.unsqueeze(1), at::randint(kLabels, {streams, 1}, at::kLong), next);
    }
    return stack(steps, 1).contiguous();
  }

  /// With a picture for each label. They differ only in their last byte.
  TensorDict drawn(const TensorDict& rows) const {
    TensorDict all = rows.copy();
    for (const Key& key : {Key{"obs", "picture"}, Key{"next", "obs", "picture"}}) {
      if (rows.contains(key)) all.set(key, at::embedding(pictures_, rows.get(key)));
    }
    return all;
  }

  static constexpr int64_t kLabels = 5;
  static constexpr int64_t kBytes = 1 << 15;

 private:
  at::Tensor stacks_;
  at::Tensor pictures_ = at::constant_pad_nd(at::arange(kLabels, at::kByte).unsqueeze(1), {kBytes - 1, 0}, 9);
  double ending_;
  double slipping_;
};

int64_t bytes_in(const TensorDict& state) {
  int64_t bytes = 0;
  for (const Value& leaf : state.values(Scope::Leaves)) bytes += static_cast<int64_t>(leaf.tensor().nbytes());
  return bytes;
}

TensorDict through_checkpoint(const TensorDict& state, const fs::path& run) {
  const fs::path file = run / detail::kRunCheckpoint;
  detail::write_checkpoint({.tensors = TensorDict({{"model", at::zeros({1})}, {"memory", state}}, {})}, file);
  detail::remove_unused_parts(run);
  return detail::read_checkpoint(file).tensors.get_tensordict("memory");
}

std::map<fs::path, detail::FileStamp> parts_in(const fs::path& run) {
  std::map<fs::path, detail::FileStamp> parts;
  for (const auto& entry : fs::directory_iterator(run / detail::kRunParts)) {
    parts[entry.path().filename()] = detail::stamp_of(entry.path());
  }
  return parts;
}

/// Each step adds 24 rows and about 2 MB of frames, and the buffer holds three steps.
Recipe screen_recipe(const testing::TempDir& dir, const std::vector<std::string>& overrides = {}) {
  return Recipe(dir.write("screen.yaml", R"(
env: {type: screen, side: 256, frames: 4}
model:
  type: sequential
  modules:
    - {type: flatten, in_keys: [obs.number], out_keys: [x]}
    - {type: discrete_actor, in_keys: [x], hidden: [4]}
train:
  algorithm: {type: dqn, rollout: 8, rounds: 1, warmup: 0, capacity: 72, n_step: 2, priority_alpha: 0.5, eval_episodes: 1}
  steps: 6
  batch_size: 4
  checkpoint_every: 1
  accelerate: false
)"),
                {.overrides = overrides}, with_screens());
}

TensorDict saved_in(const fs::path& run) { return detail::read_checkpoint(run / detail::kRunCheckpoint).tensors; }

}  // namespace

TEST_CASE("frames stacks the observations of any type, and an episode begins with copies of its first") {
  const Registry registry = with_screens();
  const Config section = detail::parse_config("{type: screen, frames: 3}", "env.yaml");
  const auto environment = registry.make<rl::Environment>(section);
  CHECK(environment->specs().at({"obs", "picture"}) == Spec{.shape = {3, 2, 2}, .dtype = at::kByte});
  CHECK(environment->specs().at("legal").shape == std::vector<int64_t>{2});
  CHECK(environment->render(2).eq(2).all().item<bool>());
  CHECK(environment->pictures_per_second() == 7);

  rl::Collector collector(environment, testing::always(at::zeros({}, at::kLong)));
  const TensorDict steps = collector.collect(4);
  CHECK(numbers(steps.get({"obs", "number"})[1]) == std::vector<float>{10, 10, 10, 10, 10, 11, 10, 11, 12, 10, 10, 10});
  CHECK(numbers(steps.get({"next", "obs", "number"})[0]) == std::vector<float>{0, 0, 1, 0, 1, 2, 0, 0, 1, 0, 1, 2});
  CHECK(steps.get({"obs", "picture"}).eq(steps.get({"obs", "number"}).unsqueeze(-1)).all().item<bool>());

  rl::Collector resumed(registry.make<rl::Environment>(section), testing::always(at::zeros({}, at::kLong)));
  resumed.load_state(testing::through_file(collector.state()));
  CHECK(equal(resumed.collect(3), collector.collect(3)));

  const auto film = registry.make<rl::Environment>(detail::parse_config("{type: film, frames: 5}", "env.yaml"));
  CHECK((film->specs() == Screen(5).specs()));
  CHECK_ERROR(ConfigError, "at least 1", testing::builtin_environment("{type: cart_pole, frames: 0}"));
  CHECK_ERROR(ConfigError, "memory", testing::builtin_environment("{type: cart_pole, frames: 1000000000000000}"));
}

TEST_CASE("an agent's stack begins when it joins") {
  const auto environment = rl::stack_frames(std::make_shared<Screen>(2, 2), 3);
  CHECK(environment->agents() == 2);
  const std::vector<rl::Start> starts{{.instance = 0}, {.instance = 1}};
  environment->reset(starts);
  const TensorDict action({{"action", at::zeros({2, 2}, at::kLong)}}, {2, 2});
  environment->step(action);
  const TensorDict shown = environment->step(action);
  CHECK(numbers(shown.get({"obs", "number"})[1]) == std::vector<float>{10, 11, 12, 11, 11, 12});
  CHECK(numbers(shown.get("active")) == std::vector<float>{0, 0, 1, 1});
}

TEST_CASE("a buffer that stores each frame once gives what a plain one gives, however its rows overlap") {
  const auto [streams, frames, capacity, ending, slipping] = GENERATE(table<int64_t, int64_t, int64_t, double, double>(
      {{1, 4, 70, 0.05, 0}, {3, 4, 71, 0.7, 0}, {4, 3, 45, 0.1, 0.2}, {5, 1, 64, 0.1, 0.1}, {6, 2, 5, 0.1, 0}}));
  CAPTURE(streams, frames);
  at::manual_seed(streams);
  rl::Random random(streams);
  const testing::TempDir run;
  LabelledSteps source(streams, frames, ending, slipping);
  const rl::ReplayOptions options{.capacity = capacity, .alpha = streams % 2 == 0 ? 0.6 : 0, .gamma = 0.9, .n_step = 3};
  rl::ReplayBuffer plain(options);
  rl::ReplayBuffer pooled(options);
  const auto both = [&](const auto& action) {
    action(plain);
    action(pooled);
  };
  both([](rl::ReplayBuffer& buffer) { buffer.mark(); });
  for (int round = 0; round < 60; ++round) {
    CAPTURE(round);
    const TensorDict steps = source.take(round == 30 ? capacity / streams + 2 : 1 + random.below(6));
    plain.extend(steps);
    pooled.extend(source.drawn(steps));
    const TensorDict rows = plain.sample(4);
    REQUIRE(equal(pooled.sample(4), source.drawn(rows)));
    if (options.alpha > 0) {
      both(
          [&](rl::ReplayBuffer& buffer) { buffer.update_priorities(rows.get("index"), rows.get({"next", "reward"})); });
    }
    if (round > 30 && capacity > streams) {
      REQUIRE(equal(pooled.sample_slices(2, 2), source.drawn(plain.sample_slices(2, 2))));
    }
    const int64_t choice = round == 0 ? 0 : random.below(6);
    if (choice == 0) {
      pooled.state();  // It names parts that are about to change.
      both([](rl::ReplayBuffer& buffer) { buffer.rewind(); });
    }
    if (choice == 1) pooled.load_state(through_checkpoint(pooled.state(), run.path()));
    if (choice <= 2) both([](rl::ReplayBuffer& buffer) { buffer.mark(); });
  }
  CHECK(equal(pooled.rows(), source.drawn(plain.rows())));
}

TEST_CASE("a row takes one frame, and a checkpoint writes only the new ones and keeps no old ones") {
  constexpr int64_t kCapacity = 400;
  at::manual_seed(0);
  const testing::TempDir run;
  LabelledSteps source(4, 4, 0.01, 0);
  rl::ReplayBuffer buffer({.capacity = kCapacity});
  std::map<fs::path, detail::FileStamp> earlier;
  for (int round = 0; round < 24; ++round) {
    buffer.extend(source.drawn(source.take(10)));
    const TensorDict saved = through_checkpoint(buffer.state(), run.path());
    if (round == 15) buffer.load_state(saved);
    CHECK(bytes_in(saved.get_tensordict("frames")) < kCapacity * LabelledSteps::kBytes * 12 / 10);

    // With the ballast, the 40 new rows are 2.6 MB, and all are 26 MB.
    std::uintmax_t written = fs::file_size(run / detail::kRunCheckpoint);
    std::uintmax_t kept = written;
    const auto parts = parts_in(run.path());
    for (const auto& [name, stamp] : parts) {
      const std::uintmax_t size = fs::file_size(run / detail::kRunParts / name);
      kept += size;
      if (!earlier.contains(name) || earlier.at(name) != stamp) written += size;
    }
    CHECK(written < 6'000'000);
    CHECK(kept < 30'000'000);
    earlier = parts;
  }

  rl::ReplayBuffer other({.capacity = kCapacity});
  CHECK_ERROR(IoError, "file of its own",
              other.load_state(load(run / detail::kRunCheckpoint).get_tensordict("memory")));
  const TensorDict damaged = buffer.state().clone();
  damaged.get({"rows", "next", "obs", "picture"}).add_(10 * kCapacity);
  CHECK_ERROR(Error, "damaged", other.load_state(damaged));
  CHECK(other.size() == 0);
}

TEST_CASE("large entries under a level with a batch of its own are replayed too") {
  const TensorDict team({{"obs", at::rand({5, 2, 200})}}, {5, 2});
  const TensorDict rows({{"team", team}, {{"next", "team"}, team}}, {5});
  rl::ReplayBuffer buffer({.capacity = 5});
  buffer.extend(rows);
  CHECK(equal(buffer.rows(), rows));
}

TEST_CASE("a run of pictures resumes exactly, wherever a save is cut off") {
  const testing::TempDir dir;
  const Recipe recipe = screen_recipe(dir);
  recipe.trainer({.out = dir / "whole"}).run();

  // A copy of the folder before a call to the system is what a kill there would leave.
  Trainer trainer = recipe.trainer({.out = dir / "run"});
  while (trainer.steps_done() < 4) trainer.step();
  std::vector<fs::path> copies;
  int calls = 0;
  detail::save_fault = [&](std::string_view doing) {
    if (doing != "replace" && calls++ > 0) return 0;
    copies.push_back(dir / std::to_string(copies.size()));
    fs::copy(dir / "run", copies.back(), fs::copy_options::recursive);
    return 0;
  };
  trainer.step();
  detail::save_fault = nullptr;
  REQUIRE(copies.size() >= 4);
  for (const fs::path& copy : copies) {
    recipe.trainer({.out = copy, .resume = true}).run();
    CHECK(equal(saved_in(copy), saved_in(dir / "whole")));
    CHECK(parts_in(copy).size() == parts_in(dir / "whole").size());
  }

  fs::remove(dir / "whole" / detail::kRunParts / parts_in(dir / "whole").begin()->first);
  CHECK_ERROR(IoError, "cannot resume", recipe.trainer({.out = dir / "whole", .extend = 1}));
  CHECK(Recipe(dir / "whole", {}, with_screens()).evaluate().at("return") == 2);
}

TEST_CASE("the best checkpoint keeps its parts") {
  const testing::TempDir dir;
  screen_recipe(dir, {"train.keep_best=true", "train.monitor=return", "train.eval_every=1"})
      .trainer({.out = dir / "run"})
      .run();
  const detail::Checkpoint best = detail::read_checkpoint(dir / "run" / detail::kRunBest);
  CHECK(best.step == 1);
  CHECK(best.lacking.empty());
}

TEST_CASE("a checkpoint of format version 2 resumes with the rows that it held") {
  const testing::TempDir dir;
  fs::copy("tests/fixtures/run_v2", dir / "run", fs::copy_options::recursive);
  rl::ReplayBuffer buffer({.capacity = 24});
  buffer.load_state(saved_in(dir / "run").get_tensordict({"experience", "0", "memory"}));
  const TensorDict rows = buffer.rows();
  REQUIRE(rows.get("obs").sizes() == at::IntArrayRef{24, 32, 4});
  CHECK(rows.get("obs").slice(1, 1).equal(rows.get({"next", "obs"}).slice(1, 0, -1)));
  CHECK(Recipe(dir / "run").trainer({.out = dir / "run", .extend = 1}).run().at("frames") == 40);
}

}  // namespace tensordict::frames_test
