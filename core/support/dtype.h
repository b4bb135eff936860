#pragma once

#include <c10/core/Scalar.h>
#include <c10/core/ScalarType.h>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tensordict::detail {

/// PyTorch's name without the module: "float32".
std::string dtype_name(at::ScalarType dtype);
std::optional<at::ScalarType> parse_dtype(std::string_view name);
/// The names that `parse_dtype` accepts.
std::vector<std::string> dtype_names();

/// The name in a safetensors header, "F32"; empty if the format has none.
std::string_view safetensors_name(at::ScalarType dtype);
std::optional<at::ScalarType> parse_safetensors_dtype(std::string_view name);

/// Whether `dtype` holds `value` without truncation or overflow. Rounding a float is allowed.
bool can_hold(at::ScalarType dtype, const at::Scalar& value);

}  // namespace tensordict::detail
