#pragma once

#include <tensordict/models/rl/collector.h>
#include <tensordict/models/rl/column.h>

namespace tensordict::rl::internal {

/// Those of `offered_specs` that steps hold for `policy`: `agent` and the team's only if it reads them.
Specs specs_for(const Environment& environment, const TensorDictModule* policy);

/// How many rows a policy acts for at once.
inline int64_t rows_of(const Environment& environment) {
  return environment.count() * std::max<int64_t>(environment.agents(), 1);
}

/// Shows the agents of an environment as rows, those of one instance after another.
///
/// To all else, an absent agent plays episodes of one step without reward, so that no state and no sum goes across its
/// absence. It sees what a teammate sees, so that a policy is only given what it can bear.
class Team {
 public:
  /// `environment` outlives this. `specs` are from `specs_for`.
  Team(Environment& environment, const Specs& specs);

  /// Begins an episode in the instances that `starts` lists, and then lists there the rows that begin anew.
  void begin(std::vector<Start>& starts);
  /// As `Environment::step`, whose argument it takes. Brings each instance's episode in `running` up to date.
  const TensorDict& step(const TensorDict& acted, std::span<Episode> running);
  /// What `begin` or `step` left, with a row for each agent.
  const TensorDict& shown() const { return shown_; }
  bool is_over(int64_t instance) const;
  /// `message`, with the instance and the agent in place of a row that it begins with.
  std::string explain(std::string message) const;

  /// All that it keeps from one step to the next.
  std::vector<Column> state() const { return {active_, took_part_, earned_}; }

 private:
  at::Tensor entry_for(std::string_view op, const TensorDict& given, const Column& column) const;
  void settle(int64_t instance, Episode& episode);
  void show(int64_t instance);

  Environment* environment_;
  int64_t agents_;
  int64_t rows_;
  std::vector<Column> own_;                        // each agent's observations
  std::vector<std::pair<Column, Column>> joined_;  // one of those or `active`, and the team's
  Column active_{"active", rows_, {.dtype = at::kBool}};
  Column acted_{"acted", rows_, active_.spec()};  // in the last step, until `begin`
  Column reward_{"reward", rows_, {}};
  Column terminated_{"terminated", rows_, active_.spec()};
  Column truncated_{"truncated", rows_, active_.spec()};
  Column took_part_{"took_part", rows_, active_.spec()};    // in this episode,
  Column earned_{"earned", rows_, {.dtype = at::kDouble}};  // and with what
  TensorDict shown_{{}, {}};
};

}  // namespace tensordict::rl::internal
