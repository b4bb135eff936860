#pragma once

// Python's arithmetic on sizes: in a program's nodes, and in its guards.

#include <tensordict/models/model/exported/program.h>

namespace tensordict::detail::pt2 {

/// By a node's target, such as `_operator.add` or `torch.ops.aten.sym_size.int`. Null if there is none.
const NumberFunction* find_number_function(std::string_view target);

bool is_true(const c10::IValue& number);

/// Nothing for a condition on anything but the sizes of the `inputs`, or in words that are not known.
std::optional<Guard> parse_guard(const std::string& code, const std::vector<Port>& inputs);
/// PyTorch assumes throughout that no size is 1, though programs work there. So at that size only equations count.
bool holds(const Guard& guard, const std::vector<at::Tensor>& inputs);

}  // namespace tensordict::detail::pt2
