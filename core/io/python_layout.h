#pragma once

// How Python tensordict's `to_safetensors` describes a tensordict, in one string of a file's metadata.

#include <tensordict/core/tensordict.h>

#include <map>

namespace tensordict::detail {

constexpr const char* kPythonLayoutField = "tensordict";

/// The description of a Plain tensordict, whose leaves are stored under the `names` of their keys.
std::string write_python_layout(const TensorDict& td, const std::map<Key, std::string>& names);

/// The tensordict that `text` describes, which must use each of `tensors` once. Entries that no tensordict here can
/// hold are left out, and added to `skipped`.
TensorDict read_python_layout(std::string_view text, std::map<std::string, at::Tensor> tensors,
                              std::vector<std::string>& skipped);

}  // namespace tensordict::detail
