#include <tensordict/core/index/row_kernel.h>
#include <tensordict/core/support/message.h>
#include <tensordict/core/support/shape.h>
#include <tensordict/models/rl/actor.h>
#include <tensordict/models/rl/collector.h>
#include <tensordict/models/rl/stepper.h>
#include <tensordict/nn/support/key_set.h>
#include <tensordict/nn/support/scopes.h>

#include <ATen/Functions.h>
#include <ATen/record_function.h>

#include <cmath>

namespace tensordict::rl {

using detail::fail;
using internal::Column;

struct Collector::State : internal::Stepper {
  State(std::shared_ptr<Environment> given, const ModulePtr& policy, const CollectorOptions& options)
      : Stepper(*given, policy, options, [](int64_t /*instance*/, Random& seeds) { return seeds.bits(); }),
        owned(std::move(given)),
        targets(columns.size()),
        first_rows(count) {}

  void step_into(int64_t time) {
    step(epsilon, [&](std::size_t first, std::size_t end) {
      for (std::size_t k = first; k < end; ++k) {
        const Column& column = columns[k];
        detail::scatter_rows(targets[k] + time * column.width, column.data, column.width, {first_rows.data(), count});
      }
    });
    for (int64_t i = 0; i < instances; ++i) {
      if (!is_over(i)) continue;
      episodes.push_back(running[i]);
      starts.push_back({i, random.bits()});
    }
    begin();
    frames += count;
  }

  std::vector<Column> of_team() const { return team ? team->state() : std::vector<Column>(); }

  std::shared_ptr<Environment> owned;
  std::vector<std::byte*> targets;  // where each column goes
  std::vector<int64_t> first_rows;  // of each row there
  std::vector<Episode> episodes;
  int64_t frames = 0;
  double epsilon = 0;
  bool failed = false;  // in the middle of a step
};

Collector::Collector(std::shared_ptr<Environment> environment, const ModulePtr& policy,
                     const CollectorOptions& options) {
  if (environment == nullptr) fail<TypeError>("Collector: the environment is null");
  state_ = std::make_unique<State>(std::move(environment), policy, options);
}

Collector::Collector(Collector&&) noexcept = default;
Collector& Collector::operator=(Collector&&) noexcept = default;
Collector::~Collector() = default;

TensorDict Collector::collect(int64_t steps) {
  if (steps < 1) fail<ShapeError>("collect: steps must be at least 1, got ", steps);
  double bytes = 0;
  for (const Column& column : state_->columns) bytes += static_cast<double>(column.tensor.nbytes());
  internal::check_room(bytes * static_cast<double>(steps), c10::str("collect: a rollout of ", steps, " steps"));
  TensorDict out = internal::zeros_like_columns(state_->columns, detail::concat(state_->batch, steps));
  collect_out(out);
  return out.dim() == 2 ? out.set_names({"env", "time"}) : out.set_names({"env", "agent", "time"});
}

void Collector::collect_out(const TensorDict& out) {
  RECORD_USER_SCOPE("acting");
  State& s = *state_;
  const int64_t count = s.count;
  if (s.failed) fail<Error>("collect: an earlier step failed, so load a state first");
  if (out.dim() != std::ssize(s.batch) + 1 || !detail::starts_with(out.batch_size(), s.batch)) {
    fail<ShapeError>("collect_out: the batch size is ", out.batch_size(), ", expected [", c10::Join(", ", s.batch),
                     ", steps]");
  }
  const int64_t steps = out.size(-1);
  for (std::size_t k = 0; k < s.targets.size(); ++k) {
    s.targets[k] = s.columns[k].target_in("collect_out", out);
  }
  for (int64_t i = 0; i < count; ++i) s.first_rows[i] = i * steps;
  s.episodes.clear();
  s.episodes.reserve(s.instances * steps);
  const detail::Modes::Held acting = s.actor->acting();
  try {
    for (int64_t time = 0; time < steps; ++time) s.step_into(time);
  } catch (const std::exception& error) {
    s.failed = true;
    fail<Error>("collect: at frame ", s.frames, ", ", detail::plain_message(error));
  }
}

void Collector::set_epsilon(double epsilon) {
  if (std::isnan(epsilon) || epsilon < 0 || epsilon > 1) {
    fail<ConfigError>("set_epsilon: it must be from 0 to 1, got ", epsilon);
  }
  if (epsilon > 0) state_->actor->expect_random();
  state_->epsilon = epsilon;
}

const std::vector<Episode>& Collector::episodes() const { return state_->episodes; }
int64_t Collector::frames() const { return state_->frames; }
std::vector<std::string> Collector::fallbacks() const { return state_->actor->fallbacks(); }

TensorDict Collector::state() const {
  State& s = *state_;
  if (s.failed) fail<Error>("state: a step failed, and left the collector nothing to go on from");
  std::vector<double> rewards;
  std::vector<int64_t> lengths;
  for (const Episode& episode : s.running) {
    rewards.push_back(episode.total_reward);
    lengths.push_back(episode.length);
  }
  TensorDict state({{"generator", internal::save_random(s.random)},
                    {"frames", at::scalar_tensor(s.frames, at::kLong)},
                    {"epsilon", at::scalar_tensor(s.epsilon, at::kDouble)},
                    {"rewards", at::tensor(rewards)},
                    {"lengths", at::tensor(lengths)}},
                   {});
  for (const Column& column : s.inputs) state.set(Key("inputs") / column.key, column.tensor.clone());
  for (const Column& column : s.of_team()) state.set(Key("team") / column.key, column.tensor.clone());
  if (const TensorDict own = s.environment->state(); !own.is_empty()) state.set("environment", own.clone());
  return state;
}

void Collector::load_state(const TensorDict& state) {
  State& s = *state_;
  const int64_t count = s.count;
  const Random random = internal::load_random(state.get("generator"));
  const auto frames = internal::saved_entry(state, "frames", at::kLong, {}).item<int64_t>();
  const auto epsilon = internal::saved_entry(state, "epsilon", at::kDouble, {}).item<double>();
  const Column rewards("rewards", internal::saved_entry(state, "rewards", at::kDouble, s.instances));
  const Column lengths("lengths", internal::saved_entry(state, "lengths", at::kLong, s.instances));
  const TensorDict inputs = state.get_tensordict("inputs");
  for (const Column& column : s.inputs) column.entry_of("load_state", inputs, column.key, count);
  for (const Column& column : s.of_team()) column.entry_of("load_state", state, Key("team") / column.key, count);

  const bool goes_on = state.contains("environment") && s.environment->load_state(state.get_tensordict("environment"));
  s.random = random;
  s.frames = frames;
  set_epsilon(epsilon);
  s.episodes.clear();
  s.starts.clear();
  if (goes_on) {
    for (const Column& column : s.inputs) column.read("load_state", inputs, column.key);
    for (const Column& column : s.of_team()) column.read("load_state", state, Key("team") / column.key);
    for (int64_t i = 0; i < s.instances; ++i) s.running[i] = {rewards.all<double>()[i], lengths.all<int64_t>()[i]};
  } else {
    for (int64_t i = 0; i < s.instances; ++i) s.starts.push_back({i, s.random.bits()});
    s.begin();
  }
  s.failed = false;
}

std::map<Key, Key> recurrent_state(const TensorDictModule& policy, const Specs& observations) {
  const detail::KeySet written(policy.out_keys());
  std::map<Key, Key> state;
  for (const Key& key : policy.optional_keys()) {
    if (observations.contains(key) || key == Key("is_init")) continue;
    if (const Key next = Key("next") / key; written.covers(next)) {
      state.emplace(key, next);
    } else if (written.covers(key)) {
      state.emplace(key, key);
    }
  }
  return state;
}

}  // namespace tensordict::rl
