#pragma once

#include <tensordict/core/error.h>
#include <tensordict/core/support/message.h>

#include <c10/util/safe_numerics.h>

#include <cstdint>

namespace tensordict::detail {

/// The size of `count` parts side by side. Left to wrap around, a product could give a layer that is small and wrong.
inline int64_t size_of_parts(int64_t count, int64_t size) {
  int64_t product = 0;
  if (c10::mul_overflows(count, size, &product)) fail<ConfigError>(count, " parts of ", size, " overflow a size");
  return product;
}

}  // namespace tensordict::detail
