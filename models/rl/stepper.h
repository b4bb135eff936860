#pragma once

#include <tensordict/models/rl/actor.h>

namespace tensordict::rl::internal {

/// One step of a policy in an environment, held in columns that every step reuses.
class Stepper {
 public:
  /// Begins an episode in every instance, as `starts` say.
  Stepper(Environment& environment, const ModulePtr& policy, const CollectorOptions& options,
          std::span<const Start> starts);

  /// Fills all of `columns`, and adds to `running`.
  void step(Random& random, double epsilon);
  /// Moves on to the next observations, or to new episodes in the instances that `starts` lists.
  void advance(std::span<const Start> starts);

  bool is_done(int64_t instance) const { return done_.all<bool>()[instance]; }
  /// The whole step.
  const std::vector<Column>& columns() const { return columns_; }
  /// What the next step starts from: the observations, `is_init` and the recurrent state.
  const std::vector<Column>& inputs() const { return inputs_; }
  /// Each instance's episode so far.
  std::vector<Episode>& running() { return running_; }
  Actor& actor() { return actor_; }

 private:
  void begin(std::span<const Start> starts);
  Actor first_actor(const ModulePtr& policy, const CollectorOptions& options, std::span<const Start> starts);

  Environment* environment_;
  std::vector<Actor::Carried> observations_;
  std::vector<Actor::Carried> state_;
  Column is_init_;
  Column reward_;
  Column terminated_;
  Column truncated_;
  Column done_;
  std::vector<Column> inputs_;
  std::vector<Column> columns_;
  std::vector<Episode> running_;
  Actor actor_;
  TensorDict acted_;  // what the environment is given
};

}  // namespace tensordict::rl::internal
