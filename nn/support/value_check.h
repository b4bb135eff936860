#pragma once

// Checks of a tensor's values that never make the host wait for a GPU.

#include <tensordict/core/support/raw_memory.h>

#include <ATen/core/Tensor.h>
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/aminmax.h>
#include <c10/util/StringUtil.h>

#include <string>

namespace tensordict::detail {

/// Whether a value breaks the `rule`, which says of a double, or of each value of a tensor, whether it lies in some
/// interval. On a GPU this is false at once, and a value that breaks it later stops the device with `message`.
/// A recording keeps the check, which then throws `message`.
template <class Rule>
bool breaks_rule(const at::Tensor& values, const Rule& rule, const char* message) {
  if (values.numel() == 0 || values.is_meta()) return false;
  if (values.is_cuda() || is_recording) {
    at::_assert_async(rule(values).all(), message);
    return false;
  }
  const auto [least, most] = at::aminmax(values.detach());  // both NaN if any value is
  return !rule(least.item<double>()) || !rule(most.item<double>());
}

/// The index of the first true value of a bool tensor that has one.
inline at::DimVector first_true(const at::Tensor& flags) {
  const at::Tensor index = flags.nonzero()[0].cpu().contiguous();
  return at::DimVector(at::IntArrayRef(index.const_data_ptr<int64_t>(), index.numel()));
}

/// "nan at [2, 0]": the first of the `values` where `flags`, of the same shape, is true.
inline std::string describe_first(const at::Tensor& values, const at::Tensor& flags) {
  const auto value = values.detach().masked_select(flags)[0].item<double>();
  return c10::str(value, " at ", at::IntArrayRef(first_true(flags)));
}

}  // namespace tensordict::detail
