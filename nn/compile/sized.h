#pragma once

#include <tensordict/nn/compile/snapshot.h>
#include <tensordict/nn/plan/plan.h>

namespace tensordict::detail {

/// A graph, planned at one size.
struct SizedPlan {
  Plan plan;
  std::size_t buffers;
  std::vector<Operand> inputs;   ///< Contiguous, and never written.
  std::vector<Operand> outputs;  ///< Contiguous, each with a buffer of its own.
  std::size_t table_bytes;       ///< Of what follows from the sizes alone, such as a causal mask.
};

/// Runs the graph once through ATen on `inputs`, and passes on what that throws. The snapshot must outlive the plan.
SizedPlan plan_at(const Graph& graph, Snapshot& snapshot, const std::vector<at::Tensor>& inputs,
                  c10::ArrayRef<int64_t> sizes);

}  // namespace tensordict::detail
