#pragma once

// Learning by acting, in namespace tensordict::rl: environments, collecting experience, advantages and replay.

#include <tensordict/models/rl/collector.h>
#include <tensordict/models/rl/environment.h>
#include <tensordict/models/rl/evaluate.h>
#include <tensordict/models/rl/frame_stack.h>
#include <tensordict/models/rl/gae.h>
#include <tensordict/models/rl/python/environments.h>
#include <tensordict/models/rl/random.h>
#include <tensordict/models/rl/replay_buffer.h>
#include <tensordict/models/rl/simulator.h>
