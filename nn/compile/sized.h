#pragma once

#include <tensordict/nn/compile/snapshot.h>
#include <tensordict/nn/plan/plan.h>

namespace tensordict::detail {

/// A graph, taken apart at one size. The fields are as below.
struct SizedTape {
  Tape tape;
  std::vector<Operand> inputs;
  std::vector<Operand> outputs;
  std::size_t table_bytes;

  /// For each buffer, whether it is an input's or an output's.
  std::vector<bool> is_bound() const;
};

/// A graph, planned at one size.
struct SizedPlan {
  Plan plan;
  std::size_t buffers;
  std::vector<Operand> inputs;   ///< Contiguous, and never written.
  std::vector<Operand> outputs;  ///< Contiguous, each with a buffer of its own.
  std::size_t table_bytes;       ///< Of what follows from the sizes alone, such as a causal mask.
};

/// These run the graph once through ATen on `inputs`, and pass on what that throws. The snapshot must outlive the
/// result.
SizedTape tape_at(const Graph& graph, const Snapshot& snapshot, const std::vector<at::Tensor>& inputs,
                  c10::ArrayRef<int64_t> sizes);
SizedPlan plan_at(const Graph& graph, Snapshot& snapshot, const std::vector<at::Tensor>& inputs,
                  c10::ArrayRef<int64_t> sizes);

}  // namespace tensordict::detail
