#pragma once

#include <tensordict/core/index/row_kernel.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/rl/actor.h>
#include <tensordict/models/rl/collector.h>

#include <ATen/Functions.h>

#include <cmath>

namespace tensordict::rl::internal {

/// A policy in an environment, with one step in columns that every step reuses. The policy reads the observations
/// where they lie, and those that follow then replace them.
struct Stepper {
  /// Begins an episode in every instance, from the seed that `seed_for` gives it.
  Stepper(Environment& given, const ModulePtr& policy, const CollectorOptions& options, const auto& seed_for)
      : environment(&given), count(given.count()), random(options.seed), running(count) {
    for (const auto& [key, spec] : given.specs()) observations.emplace_back(key, count, spec);
    inputs = observations;
    inputs.push_back(is_init);
    for (int64_t i = 0; i < count; ++i) starts.push_back({i, seed_for(i, random)});
    begin();
    actor.emplace(policy, inputs, given.actions(), options);

    std::vector<Column> next;
    next.reserve(observations.size());
    for (const Column& now : observations) next.emplace_back(Key("next") / now.key, now.tensor);
    for (const Actor::Carried& part : actor->carried()) {
      inputs.push_back(part.before);
      next.push_back(part.after);
    }
    next.insert(next.end(), {reward, terminated, truncated, done});
    columns = inputs;
    for (const Column& output : actor->outputs()) {
      // What happened has precedence over a policy's prediction of it.
      if (find_column(next, output.key) == nullptr) columns.push_back(output);
    }
    acted = share_columns(columns, count).lock_();
    first_next = columns.size();
    columns.insert(columns.end(), next.begin(), next.end());
    columns.emplace_back(instance_key(), at::arange(count, at::kInt));
  }

  /// Begins the episodes that `starts` lists, and empties that.
  void begin() {
    if (starts.empty()) return;
    const TensorDict shown = environment->reset(starts);
    for (const Column& now : observations) {
      const at::Tensor first = detail::as_raw(now.entry_of("the environment's reset", shown, now.key, count));
      for (const auto& [i, seed] : starts) {
        std::copy_n(detail::bytes_of(first) + i * now.width, now.width, now.row<std::byte>(i).begin());
      }
      check_finite(now, now.key);
    }
    for (const auto& [i, seed] : starts) {
      is_init.row<bool>(i)[0] = true;
      running[i] = {};
      for (std::size_t k = observations.size() + 1; k < inputs.size(); ++k) {
        std::ranges::fill(inputs[k].row<std::byte>(i), std::byte{});
      }
    }
    starts.clear();
  }

  /// Calls `record` with a range of `columns` while those hold the step. Episodes that are `done` await `begin`.
  void step(double epsilon, const auto& record) {
    static const Key kReward("reward");
    static const Key kTerminated("terminated");
    static const Key kTruncated("truncated");
    constexpr std::string_view kOp = "the environment's step";

    actor->act(random, epsilon);
    record(0, first_next);
    const TensorDict shown = environment->step(acted);
    for (const Column& now : observations) {
      now.read(kOp, shown, now.key);
      check_finite(now, now.key);
    }
    reward.read(kOp, shown, kReward);
    check_finite(reward, kReward);
    terminated.read(kOp, shown, kTerminated);
    truncated.read(kOp, shown, kTruncated);
    for (int64_t i = 0; i < count; ++i) {
      is_init.row<bool>(i)[0] = false;
      done.row<bool>(i)[0] = terminated.row<bool>(i)[0] || truncated.row<bool>(i)[0];
      running[i].total_reward += reward.row<float>(i)[0];
      ++running[i].length;
    }
    record(first_next, columns.size());
    for (const auto& [before, after] : actor->carried()) before.read(after.tensor);
  }

  static void check_finite(const Column& column, const Key& name) {
    const auto check = [&](const auto values) {
      const auto found = std::ranges::find_if(values, [](auto value) { return !std::isfinite(value); });
      if (found == values.end()) return;
      detail::fail<Error>("instance ", (found - values.begin()) / (std::ssize(values) / column.rows),
                          ": the environment gave ", *found, " in ", detail::quote_key(name));
    };
    if (column.tensor.scalar_type() == at::kFloat) check(column.all<float>());
    if (column.tensor.scalar_type() == at::kDouble) check(column.all<double>());
  }

  Environment* environment;
  int64_t count;
  Random random;
  std::vector<Episode> running;  // each instance's so far
  std::vector<Start> starts;
  std::vector<Column> observations;
  Column is_init{"is_init", count, {.dtype = at::kBool}};
  Column reward{{"next", "reward"}, count, {}};
  Column terminated{{"next", "terminated"}, count, is_init.spec()};
  Column truncated{{"next", "truncated"}, count, is_init.spec()};
  Column done{{"next", "done"}, count, is_init.spec()};
  std::vector<Column> inputs;   // what a step starts from: the observations, `is_init` and the recurrent state
  std::vector<Column> columns;  // the whole step,
  std::size_t first_next = 0;   // and where in it what followed the action begins
  std::optional<Actor> actor;
  TensorDict acted{{}, {}};  // what the environment is given
};

}  // namespace tensordict::rl::internal
