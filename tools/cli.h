#pragma once

#include <tensordict/models/registry.h>

namespace tensordict {

/// Runs the `tensordict` program with the types in `registry`, and returns its exit status: 0, 2 for bad input,
/// or 1. As a program may, it sets up logging, signal handlers, LibTorch's threads and the allocator.
int run_cli(int argc, const char* const* argv, const Registry& registry = Registry::builtin());

}  // namespace tensordict
