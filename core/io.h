#pragma once

#include <tensordict/core/tensordict.h>

#include <filesystem>
#include <string>
#include <vector>

namespace tensordict {

/// Writes one file if `path` ends in `.safetensors`, and otherwise a folder in Python tensordict's memmap layout.
/// A reader sees all of the earlier save or all of the new one. Throws IoError rather than replace a folder that
/// holds other files.
void save(const TensorDict& td, const std::filesystem::path& path);

struct LoadOptions {
  /// Whether in-place writes reach the file, and other processes that have it loaded. The keys are then locked.
  /// Texts can then be written only in a folder.
  bool write_through = false;
  /// Receives the keys of entries that are neither tensors nor texts, such as Python numbers. Without it, LibTorch
  /// warns of them.
  std::vector<std::string>* skipped = nullptr;
};

/// Maps a .safetensors file, an .npy file or a memmap folder into memory, on the CPU; data is read when it is first
/// used. An .npz file is read whole. Throws IoError if it is damaged.
TensorDict load(const std::filesystem::path& path, const LoadOptions& options = {});

/// The kind, the batch size, and each entry's key, shape and dtype, as `tensordict inspect --json` prints them, with
/// the names that `load` has `skipped`. Reads no values. A size in which the members of a lazy stack differ is -1.
std::string describe_json(const TensorDict& td, const std::vector<std::string>& skipped = {});

}  // namespace tensordict
