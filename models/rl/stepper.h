#pragma once

#include <tensordict/core/index/row_kernel.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/rl/actor.h>
#include <tensordict/models/rl/collector.h>
#include <tensordict/models/rl/team.h>

#include <ATen/Functions.h>

#include <cmath>

namespace tensordict::rl::internal {

/// A policy in an environment, with one step in columns that every step reuses. The policy reads the observations
/// where they lie, and those that follow then replace them. A row is an instance, or one agent of it.
struct Stepper {
  /// Begins an episode in every instance, from the seed that `seed_for` gives it.
  Stepper(Environment& given, const ModulePtr& policy, const CollectorOptions& options, const auto& seed_for)
      : environment(&given), instances(given.count()), count(rows_of(given)), random(options.seed), running(instances) {
    const Specs specs = specs_for(given, policy.get());
    if (given.agents() > 0) {
      team.emplace(given, specs);
      batch.push_back(given.agents());
    }
    for (const auto& [key, spec] : specs) observations.emplace_back(key, count, spec);
    inputs = observations;
    inputs.push_back(is_init);
    for (int64_t i = 0; i < instances; ++i) starts.push_back({i, seed_for(i, random)});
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
    acted = share_columns(columns, count).reshape(batch).lock_();
    first_next = columns.size();
    columns.insert(columns.end(), next.begin(), next.end());
    columns.emplace_back(instance_key(), at::arange(count, at::kInt));
  }

  /// Begins the episodes that `starts` lists, and empties that.
  void begin() {
    for (const Start& start : starts) running[start.instance] = {};
    if (team) team->begin(starts);
    if (starts.empty()) return;
    const TensorDict shown = team ? team->shown() : environment->reset(starts);
    for (const Column& now : observations) {
      const at::Tensor first = detail::as_raw(now.entry_of("the environment's reset", shown, now.key, count));
      for (const auto& [i, seed] : starts) {
        std::copy_n(detail::bytes_of(first) + i * now.width, now.width, now.row<std::byte>(i).begin());
      }
      check_finite(now, now.key);
    }
    for (const auto& [i, seed] : starts) {
      is_init.row<bool>(i)[0] = true;
      for (std::size_t k = observations.size() + 1; k < inputs.size(); ++k) {
        std::ranges::fill(inputs[k].row<std::byte>(i), std::byte{});
      }
    }
    starts.clear();
  }

  /// Calls `record` with a range of `columns` while those hold the step. A `begin` must follow it.
  void step(double epsilon, const auto& record) {
    static const Key kReward("reward");
    static const Key kTerminated("terminated");
    static const Key kTruncated("truncated");
    constexpr std::string_view kOp = "the environment's step";

    try {
      actor->act(random, epsilon);
    } catch (const Error& error) {
      if (!team) throw;
      detail::fail<Error>(team->explain(detail::plain_message(error)));
    }
    record(0, first_next);
    const TensorDict shown = team ? team->step(acted, running) : environment->step(acted);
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
      if (team) continue;
      running[i].total_reward += reward.row<float>(i)[0];
      ++running[i].length;
    }
    record(first_next, columns.size());
    for (const auto& [before, after] : actor->carried()) before.read(after.tensor);
  }

  /// Whether the last step ended that instance's episode.
  bool is_over(int64_t instance) const { return team ? team->is_over(instance) : done.row<bool>(instance)[0]; }

  void check_finite(const Column& column, const Key& name) const {
    const auto check = [&](const auto values) {
      const auto found = std::ranges::find_if(values, [](auto value) { return !std::isfinite(value); });
      if (found == values.end()) return;
      detail::fail<Error>("instance ", (found - values.begin()) / (std::ssize(values) / instances),
                          ": the environment gave ", *found, " in ", detail::quote_key(name));
    };
    if (column.tensor.scalar_type() == at::kFloat) check(column.all<float>());
    if (column.tensor.scalar_type() == at::kDouble) check(column.all<double>());
  }

  Environment* environment;
  int64_t instances;
  int64_t count;                          // of rows
  std::vector<int64_t> batch{instances};  // as the environment has them
  std::optional<Team> team;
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
