#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <map>
#include <string>

namespace tensordict::detail {

/// Whether a Hugging Face folder has a model.safetensors, or an index of several such files.
bool has_stored_weights(const std::filesystem::path& folder);

/// Their tensors, mapped from the files, by name. A name that starts with `prefix` loses it.
std::map<std::string, at::Tensor> read_stored_weights(const std::filesystem::path& folder, const std::string& prefix);

/// Gives the memory of such a tensor back to the system, while others keep its file mapped. It must not be read again.
void release_pages(const at::Tensor& stored);

}  // namespace tensordict::detail
