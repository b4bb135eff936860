#pragma once

// Which of LibTorch's operators a file may call, and how its values become their arguments.

#include <tensordict/models/model/exported/program.h>

namespace tensordict::detail::pt2 {

struct Operator {
  c10::OperatorHandle handle;
  /// For one that stands in for another: the arguments that it has beyond that one's.
  std::vector<std::pair<std::string, c10::IValue>> presets{};
  /// It gives only the first of the other's results.
  bool gives_first = false;
};

/// The operator for a node's target, such as `torch.ops.aten.add.Tensor`. Throws IoError, naming it, if LibTorch lacks
/// it, or if it touches files or leaves its arguments unchecked.
Operator find_operator(const std::string& target);
/// Whether the target only restates what the exporter knew.
bool is_annotation(const std::string& target);
/// The overload that takes a number in place of the tensor at `position`, or else `op`.
c10::OperatorHandle taking_number(const c10::OperatorHandle& op, std::size_t position);

/// `value` as the argument takes it, as Python would convert it. A tuple stands for a list. Throws TypeError.
c10::IValue fit(c10::IValue value, const c10::Argument& formal);
/// Takes the care that some operators leave to their Python callers. Throws ShapeError.
void prepare_arguments(const c10::OperatorHandle& op, torch::jit::Stack& arguments);

}  // namespace tensordict::detail::pt2
