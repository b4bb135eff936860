#pragma once

// Texts as NumPy holds them: code points of 32 bits, padded with zeros to one width.

#include <tensordict/core/index/text_leaf.h>

namespace tensordict::detail {

/// int32, with one more dimension. Throws IoError, which starts with `owner`, for a text that would not come back.
at::Tensor to_utf32(const at::Tensor& texts, const std::string& owner);

/// The inverse. What is no character becomes U+FFFD.
at::Tensor from_utf32(const at::Tensor& codes);

}  // namespace tensordict::detail
