#pragma once

// What an actor's `actions`, `low` and `high` say, or an environment in their place.

#include <tensordict/models/registry.h>

namespace tensordict::detail {

/// One tensor of the action that an actor writes.
struct ActorPart {
  std::vector<std::string> path{};  ///< Below each of the actor's out keys. Empty unless `actions` is a mapping.
  int64_t width = 0;                ///< How many logits it has, or elements.
  std::vector<int64_t> several{};   ///< If it is several choices.

  Key under(const Key& root) const { return path.empty() ? root : root / Key(path); }
};

/// The parts that an actor writes at `action`. Of an environment's, it takes those of its own sort.
std::vector<ActorPart> actor_parts(const ModuleConfig& config, const Key& action, bool continuous);

/// The sizes of the choices that a `probabilistic` step makes. Empty if it makes one.
std::vector<int64_t> several_of(const ModuleConfig& config, const Key& action);

/// The field `low` or `high` of that part: one number, or one for each element. Empty if it is not there.
std::vector<double> bound_of(const ModuleConfig& config, const std::string& field, const Key& action,
                             const ActorPart& part);

/// `root`, followed by all names of `action` but the first: `legal.move` for `action.move`.
Key beside_action(Key root, const Key& action);

}  // namespace tensordict::detail
