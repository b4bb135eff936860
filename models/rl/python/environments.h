#pragma once

// Environments of Gymnasium and PettingZoo. They step in Python processes, which end when the environment or the
// program does.

#include <tensordict/models/rl/environment.h>

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

namespace tensordict::rl {

/// Exactly one of `id` and `make` is given.
struct PythonOptions {
  /// A registered name, such as "CartPole-v1". With "module:" in front, that module is imported first.
  std::string id{};
  /// "module:name" of a class or a function that makes one instance.
  std::string make{};
  /// The keyword arguments of either, as a JSON object.
  std::string args = "{}";
  /// Where modules are looked for first.
  std::string folder = ".";
  /// The interpreter: a path, or a name on the PATH. By default, the first `python` or `python3` there.
  std::string python{};
  int64_t count = 1;
  /// How many processes share the instances. The results do not depend on it.
  int64_t workers = 1;
  /// An episode is truncated after this many steps; 0 for never. It replaces the limit that Gymnasium has for an `id`.
  std::optional<int64_t> max_steps{};
  /// An instance that takes more seconds than this for one call has hung; 0 for no limit. Starting may take 30.
  double timeout = 60;
  /// How far an action reaches from 0, or from a bound beyond that, on a side where its Box has no bound.
  double action_bound = 1;
};

/// A batch of Gymnasium's environments, which shows `obs`, and `legal` if they have an `action_mask`.
/// Throws ConfigError if they cannot be made. If one raises, dies or hangs later, the Error names it and has Python's
/// traceback; all episodes are then over, and a `reset` starts Python anew.
std::shared_ptr<Environment> make_gymnasium(const PythonOptions& options);

/// The same for PettingZoo's parallel environments, with the agents in the order of `possible_agents`.
std::shared_ptr<Environment> make_pettingzoo(const PythonOptions& options);

}  // namespace tensordict::rl
