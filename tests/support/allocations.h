#pragma once

#include <cstdint>

namespace tensordict::testing {

/// What this thread has asked of `operator new` so far. Making a tensor always calls it.
struct Allocations {
  int64_t calls = 0;
  int64_t bytes = 0;
};
Allocations allocations();

}  // namespace tensordict::testing
