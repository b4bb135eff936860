#pragma once

// Names, comments and numbers as C spells them.

#include <ATen/core/Tensor.h>

#include <string>
#include <string_view>
#include <vector>

namespace tensordict::detail::c {

/// `text` in the letters of an identifier, beginning with a letter.
std::string identifier(std::string_view text);
/// A distinct name for each, which neither C nor C++ nor their standard headers claim.
std::vector<std::string> field_names(const std::vector<std::string>& keys);
/// `text` as ASCII that can neither end a comment nor start another.
std::string commented(std::string_view text);

/// Empty if C99 has no such type.
std::string_view type_name(at::ScalarType dtype);
/// Exactly `value`, once it is rounded to the type.
std::string float_literal(double value, at::ScalarType dtype = at::kFloat);
std::string integer_literal(int64_t value);
/// The element at `index` of a contiguous tensor.
std::string literal(const at::Tensor& values, int64_t index);

}  // namespace tensordict::detail::c
