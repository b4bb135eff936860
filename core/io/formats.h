#pragma once

// The two file formats behind `save` and `load`; docs/files.md describes them.

#include <tensordict/core/io.h>

#include <map>

namespace tensordict::detail {

/// The strings under `__metadata__` in a safetensors header.
using Metadata = std::map<std::string, std::string>;

struct SafetensorsFile {
  TensorDict contents;
  Metadata metadata;
  std::vector<std::string> skipped{};  // the keys of entries that are not tensors
};

void write_safetensors(const TensorDict& td, const std::filesystem::path& path, Metadata metadata = {});
SafetensorsFile read_safetensors(const std::filesystem::path& path, bool write_through = false);

void write_memmap(const TensorDict& td, const std::filesystem::path& folder);
TensorDict read_memmap(const std::filesystem::path& folder, bool write_through, std::vector<std::string>& skipped);

}  // namespace tensordict::detail
