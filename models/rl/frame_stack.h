#pragma once

#include <tensordict/models/rl/environment.h>

#include <memory>

namespace tensordict::rl {

/// `environment`, showing its last `frames` observations along a new first dimension, oldest first: [84, 84] becomes
/// [frames, 84, 84]. An episode begins with that many copies of its first one, as does an agent that joins later.
/// The masks under `legal` are not stacked. Throws ConfigError unless `frames` is at least 1 and they fit in memory.
std::shared_ptr<Environment> stack_frames(std::shared_ptr<Environment> environment, int64_t frames);

}  // namespace tensordict::rl
