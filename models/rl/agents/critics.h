#pragma once

#include <tensordict/nn/sequential.h>

namespace tensordict::detail {

/// An ensemble of SAC's critics, which writes their values side by side as `q_values`, and then the least of them as
/// `q_value`.
class Critics final : public SequentialTensorDict {
 public:
  /// With `judges`, gradients go back through `action` alone, and to nothing else that a critic reads.
  Critics(const std::vector<ModulePtr>& critics, bool judges);
};

}  // namespace tensordict::detail
