#pragma once

#include <ATen/core/ivalue.h>

#include <optional>
#include <string_view>

namespace tensordict::detail {

/// An operation's floating-point operations, as far as its inputs tell them.
struct Flops {
  double fixed = 0;
  double per_output = 0;  ///< For each element of its first output.
};

/// Two for each multiply-add of a matrix product, a convolution, attention or a recurrent layer, whether a mask hides
/// it or not. Nothing for any other ATen operation, which may call these.
std::optional<Flops> flops_of(std::string_view name, c10::ArrayRef<const c10::IValue> inputs);

}  // namespace tensordict::detail
