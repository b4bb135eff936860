#pragma once

#include <tensordict/core/tensordict.h>

namespace tensordict::detail {

/// A module whose buffers stored weights may lack, since they were trained without it.
class LaterBuffers {
 public:
  virtual ~LaterBuffers() = default;
  /// By name, the values with which it changes nothing. `load_state_dict` takes them for those that are missing.
  virtual TensorDict neutral_buffers() const = 0;
};

}  // namespace tensordict::detail
