#pragma once

#include <tensordict/nn/compile/operand.h>
#include <tensordict/nn/compile/snapshot.h>

#include <string>
#include <vector>

namespace tensordict::detail {

/// A graph at one size, as kernels over an arena.
struct Plan {
  std::vector<PlanStep> steps;
  std::vector<Operand> inputs;   ///< Contiguous, and never written.
  std::vector<Operand> outputs;  ///< Contiguous, and apart from the inputs.
  int64_t arena_bytes = 0;
  std::vector<at::Tensor> tables;  ///< What follows from the sizes alone, such as a causal mask.
  std::vector<std::string> fallbacks;

  void run(const Execution& execution) const {
    for (const PlanStep& step : steps) step(execution);
  }
};

/// Runs the graph once through ATen on `inputs`, to learn the shapes, and passes on what that throws.
/// The graph and the snapshot must outlive the plan.
Plan make_plan(const Graph& graph, Snapshot& snapshot, const std::vector<at::Tensor>& inputs,
               c10::ArrayRef<int64_t> sizes);

}  // namespace tensordict::detail
