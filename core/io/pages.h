#pragma once

// Tensors that lie in a loaded file.

#include <ATen/core/Tensor.h>

namespace tensordict::detail {

/// Whether it lies in a file that was loaded without `write_through`.
bool is_private_mapping(const at::Tensor& tensor);

/// Lets the system take back the memory of such a file, which has been read. No value changes.
void page_out(const at::Tensor& tensor);

}  // namespace tensordict::detail
