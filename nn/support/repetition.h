#pragma once

#include <tensordict/nn/accelerate.h>

#include <functional>

namespace tensordict::detail {

/// Runs a plan again on the same memory. Only if `whole` does it redo what follows from the weights alone, such as
/// their packing.
using Rerun = std::function<void(bool whole)>;

/// Calls of an accelerated module, without grad, on tensors that stay while their contents change.
class Repetition {
 public:
  /// A copy of the Plain `inputs`, with the outputs. If the module is pure and one plan, and its tensors, its modes and
  /// the inputs' tensors are those of the last call, the last outputs are overwritten and nothing is allocated.
  const TensorDict& forward(AcceleratedModule& module, const TensorDict& inputs);
  /// Overwrites the outputs at less cost, for a caller who knows that only the inputs' contents have changed since
  /// `forward`. False if that is not possible, or a check fails: call `forward`, which says why.
  bool again() { return rerun(/*whole=*/false); }

 private:
  friend class Accelerator;
  bool rerun(bool whole);

  Rerun rerun_;
  const void* passage_ = nullptr;       // where the call ended,
  std::vector<const void*> addresses_;  // and the memory of its externals
  std::optional<TensorDict> outputs_;
};

}  // namespace tensordict::detail
