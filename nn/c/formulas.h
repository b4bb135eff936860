#pragma once

// The formulas as C expressions, and the small functions that those call.

#include <tensordict/nn/simd/elements.h>

#include <c10/core/ScalarType.h>

#include <string>
#include <string_view>

namespace tensordict::detail::c {

/// An expression of the variables x, y, z and a, which are float, double or int64_t.
std::string expression(Formula formula, at::ScalarType dtype);

/// The definitions of the small functions that `code` calls. A compiler warns of any others.
std::string helpers_of(std::string_view code);

}  // namespace tensordict::detail::c
