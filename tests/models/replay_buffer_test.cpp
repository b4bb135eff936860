#include <tensordict/core/ops.h>

#include <catch2/generators/catch_generators.hpp>

#include <set>

#include "acting.h"
#include "support/allocations.h"
#include "support/errors.h"

namespace tensordict::replay_buffer_test {
namespace {

using at::indexing::Slice;

/// Random episodes, in which `id` counts the steps of stream s from 1000 s.
TensorDict random_steps(int64_t streams, int64_t length) {
  at::manual_seed(streams);
  const at::Tensor id = at::arange(length) + 1000 * at::arange(streams).unsqueeze(1);
  const at::Tensor terminated = at::rand({streams, length}) < 0.1;
  const at::Tensor done = terminated | (at::rand({streams, length}) < 0.1);
  return TensorDict({{"id", id},
                     {"value", at::randn({streams, length})},
                     {{"next", "id"}, id + 1},
                     {{"next", "value"}, at::randn({streams, length})},
                     {{"next", "reward"}, at::randn({streams, length})},
                     {{"next", "terminated"}, terminated},
                     {{"next", "done"}, done}},
                    {streams, length});
}

double number_at(const TensorDict& steps, const Key& key, int64_t id) {
  return steps.get(key)[id / 1000][id % 1000].item<double>();
}

TensorDict numbered_rows(int64_t first, int64_t end) {
  return TensorDict({{"id", at::arange(first, end)}}, {end - first});
}

std::set<int64_t> distinct(const at::Tensor& ids) {
  const at::Tensor all = ids.contiguous();
  return {all.data_ptr<int64_t>(), all.data_ptr<int64_t>() + all.numel()};
}

/// The ids of the last `capacity` steps, when the streams take turns.
std::set<int64_t> newest_ids(const TensorDict& steps, int64_t capacity) {
  return distinct(steps.get("id").t().flatten().slice(0, -capacity));
}

}  // namespace

TEST_CASE("gae is the discounted sum of the surprises up to the end of the episode or of the rollout") {
  TensorDict steps = random_steps(3, 30);
  steps.set({"next", "value"}, steps.get({"next", "value"}).masked_fill(steps.get({"next", "terminated"}), NAN));
  rl::gae(steps, {.gamma = 0.9, .lambda = 0.8});
  for (const int64_t id : distinct(steps.get("id"))) {
    double expected = 0;
    for (int64_t later = id; later % 1000 < 30; ++later) {
      const auto at = [&](const Key& key) { return number_at(steps, key, later); };
      const double ahead = at({"next", "terminated"}) == 1 ? 0 : 0.9 * at({"next", "value"});
      expected += std::pow(0.72, later - id) * (at({"next", "reward"}) + ahead - at("value"));
      if (at({"next", "done"}) == 1) break;
    }
    CHECK(std::abs(number_at(steps, "advantage", id) - expected) < 1e-5);
  }
  CHECK(steps.get("return").allclose(steps.get("advantage") + steps.get("value")));
  CHECK_ERROR(ConfigError, "lambda must be from 0 to 1", rl::gae(steps, {.lambda = 2}));
  CHECK_ERROR(ShapeError, "one number for each step", rl::gae(steps.set("value", at::zeros({3, 30, 2}))));
}

TEST_CASE("a replay buffer holds the newest rows, and draws them evenly") {
  rl::ReplayBuffer buffer({.capacity = 7});
  CHECK_ERROR(Error, "empty", buffer.sample(1));
  buffer.extend(numbered_rows(0, 3));
  CHECK(distinct(buffer.sample(100).get("id")) == std::set<int64_t>{0, 1, 2});
  buffer.extend(numbered_rows(3, 20));
  buffer.extend(numbered_rows(20, 23));
  CHECK(buffer.size() == 7);
  CHECK((buffer.sample(70'000).get("id") - 16).bincount().sub(10'000).abs().max().item<int64_t>() < 400);
  buffer.extend(buffer.rows());
  CHECK(distinct(buffer.rows().get("id")) == distinct(at::arange(16, 23)));
}

TEST_CASE("after wrapping around, slices and n-step rows cross neither an episode's end nor the newest row") {
  const int64_t streams = GENERATE(1, 3);
  const int64_t length = GENERATE(2, 5);
  constexpr int64_t kCapacity = 47;
  const TensorDict steps = random_steps(streams, 70);
  rl::ReplayBuffer buffer({.capacity = kCapacity, .gamma = 0.5, .n_step = length});
  for (const TensorDict& part : steps.split(9, 1)) buffer.extend(streams == 1 ? part.squeeze(0) : part);
  const std::set<int64_t> held = newest_ids(steps, kCapacity);
  const auto last_from = [&](int64_t id) {
    int64_t last = id;
    while (last - id + 1 < length && held.contains(last + 1) && number_at(steps, {"next", "done"}, last) == 0) ++last;
    return last;
  };

  const TensorDict rows = buffer.sample(600);
  CHECK(distinct(rows.get("id")) == held);
  for (const int64_t id : held) {
    const int64_t last = last_from(id);
    double reward = 0;
    for (int64_t step = last; step >= id; --step) reward = number_at(steps, {"next", "reward"}, step) + reward / 2;
    const double discount = std::pow(0.5, last - id + 1) * (1 - number_at(steps, {"next", "terminated"}, last));
    const TensorDict own = rows.masked_select(rows.get("id") == id);
    CHECK(own.get({"next", "id"}).eq(last + 1).all().item<bool>());
    CHECK((own.get({"next", "reward"}) - reward).abs().max().item<double>() < 1e-6);
    CHECK(own.get("discount").eq(discount).all().item<bool>());
  }

  std::set<int64_t> starts = held;
  std::erase_if(starts, [&](int64_t id) { return last_from(id) != id + length - 1; });
  const at::Tensor slices = buffer.sample_slices(600, length).get("id");
  CHECK(distinct(slices.select(1, 0)) == starts);
  CHECK(slices.diff().eq(1).all().item<bool>());
  CHECK_ERROR(Error, "no 48 steps of one episode", buffer.sample_slices(1, 48));
}

TEST_CASE("a rare slice is found, and is_init ends an episode too") {
  rl::ReplayBuffer buffer({.capacity = 100'000});
  buffer.extend(numbered_rows(0, 100'000).set("is_init", at::arange(100'000) != 501));
  CHECK(distinct(buffer.sample_slices(5, 2).get("id")) == std::set<int64_t>{500, 501});
}

TEST_CASE("rows are drawn in proportion to their priorities, with weights that undo it") {
  const int64_t held = GENERATE(1, 17, 300);
  rl::ReplayBuffer buffer({.capacity = 333, .alpha = 0.5, .beta = 0.7});
  buffer.extend(numbered_rows(0, held));
  const at::Tensor priorities = at::arange(held, at::kDouble).remainder(5).square() + 0.25;
  buffer.update_priorities(at::arange(held), priorities);
  const TensorDict rows = buffer.sample(100'000);
  const at::Tensor chance = priorities.sqrt() / priorities.sqrt().sum();
  const at::Tensor expected = chance * 100'000;
  CHECK(((rows.get("id").bincount() - expected) / expected.sqrt()).abs().max().item<double>() < 4.5);
  CHECK(rows.get("index").equal(rows.get("id")));
  const at::Tensor weights = (held * chance.index({rows.get("id")})).pow(-0.7);
  CHECK(rows.get("weight").allclose((weights / weights.max()).to(at::kFloat)));
}

TEST_CASE("priorities of 0 give no NaN and no empty row, and a replaced row keeps its new priority") {
  rl::ReplayBuffer buffer({.capacity = 5, .alpha = 1});
  buffer.extend(numbered_rows(0, 3));
  buffer.update_priorities(at::arange(3), at::zeros({3}));
  const TensorDict rows = buffer.sample(100);
  CHECK(distinct(rows.get("id")) == std::set<int64_t>{0, 1, 2});
  CHECK(rows.get("weight").eq(1).all().item<bool>());
  buffer.extend(numbered_rows(3, 6));
  buffer.update_priorities(rows.get("index"), at::zeros({100}));
  CHECK(distinct(buffer.sample(100).get("id")) == std::set<int64_t>{3, 4, 5});

  const TensorDict before = buffer.state().clone();
  CHECK_ERROR(Error, "finite", buffer.update_priorities(at::arange(3, 5), at::tensor({9.F, NAN})));
  CHECK_ERROR(IndexError, "index 6", buffer.update_priorities(at::arange(5, 7), at::ones({2}) * 9));
  CHECK(equal(buffer.state(), before));
}

TEST_CASE("a restored replay buffer goes on exactly") {
  const int64_t filled = GENERATE(0, 5, 30);
  const rl::ReplayOptions options{.capacity = 41, .alpha = GENERATE(0.0, 0.6), .gamma = 0.9, .n_step = 3};
  const TensorDict steps = random_steps(2, 40);
  rl::ReplayBuffer first(options);
  first.extend(steps.index({Slice(), Slice(0, filled)}));
  if (filled > 0 && options.alpha > 0) first.update_priorities(first.sample(20).get("index"), at::rand({20}) * 3);
  first.seed(7);
  rl::ReplayBuffer second(options);
  second.load_state(testing::through_file(first.state()));
  for (rl::ReplayBuffer* buffer : {&first, &second}) buffer->extend(steps.index({Slice(), Slice(filled, filled + 6)}));
  CHECK(equal(first.sample(200), second.sample(200)));
  CHECK_ERROR(ShapeError, "capacity of 41", rl::ReplayBuffer({.capacity = 40}).load_state(first.state()));
}

TEST_CASE("extending and sampling into a reused tensordict allocate nothing") {
  rl::ReplayBuffer buffer({.capacity = 50, .alpha = 0.5, .gamma = 0.9, .n_step = 2});
  const TensorDict steps = random_steps(2, 20);
  buffer.extend(steps);
  const TensorDict out = buffer.sample(32);
  const int64_t before = testing::allocations().calls;
  buffer.extend(steps);
  buffer.sample_out(out);
  const int64_t after = testing::allocations().calls;
  CHECK(after == before);
}

TEST_CASE("rows and options that do not fit a replay buffer are refused, and change nothing") {
  rl::ReplayBuffer buffer({.capacity = 5});
  buffer.extend(numbered_rows(0, 2));
  CHECK_ERROR(KeyError, "had no \"more\"", buffer.extend(numbered_rows(2, 4).set("more", at::zeros({2}))));
  CHECK_ERROR(KeyError, "\"id\" is missing", buffer.extend(numbered_rows(2, 4).rename_key("id", "other")));
  CHECK_ERROR(TypeError, "expected int64", buffer.extend(numbered_rows(2, 4).set("id", at::zeros({2}))));
  CHECK_ERROR(ShapeError, "2 streams", buffer.extend(numbered_rows(2, 6).reshape({2, 2})));
  CHECK(equal(buffer.rows(), numbered_rows(0, 2)));
  CHECK_ERROR(ConfigError, "capacity", rl::ReplayBuffer({}));
  CHECK_ERROR(ConfigError, "needs gamma", rl::ReplayBuffer({.capacity = 5, .n_step = 2}));
  CHECK_ERROR(KeyError, "next.reward", rl::ReplayBuffer({.capacity = 5, .gamma = 0.5}).extend(numbered_rows(0, 2)));
  CHECK_ERROR(ConfigError, "memory", rl::ReplayBuffer({.capacity = int64_t{1} << 50}).extend(numbered_rows(0, 2)));
}

}  // namespace tensordict::replay_buffer_test
