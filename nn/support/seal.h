#pragma once

#include <c10/core/StorageImpl.h>

namespace tensordict::detail {

/// Makes any read of the memory throw `message`, or with null lifts that.
void seal(c10::StorageImpl& memory, const char* message);

}  // namespace tensordict::detail
