#pragma once

// The file formats behind `save` and `load`; docs/files.md describes them.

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

TensorDict read_npy(const std::filesystem::path& path);
TensorDict read_npz(const std::filesystem::path& path, std::vector<std::string>& skipped);

/// Throws an IoError that says how to export its tensors, if a regular file looks like one of `torch.save`.
void refuse_pickle(const std::filesystem::path& file);

struct NamedTensor {
  std::string name;
  at::Tensor tensor;
};
/// With batch size []. A name stays whole if nesting would clash, as "a.b" would beside a tensor "a".
TensorDict nest_at_dots(const std::vector<NamedTensor>& tensors);

void write_memmap(const TensorDict& td, const std::filesystem::path& folder);
TensorDict read_memmap(const std::filesystem::path& folder, bool write_through, std::vector<std::string>& skipped);

}  // namespace tensordict::detail
