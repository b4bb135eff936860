#pragma once

#include <tensordict/core/tensordict.h>

#include <filesystem>

namespace tensordict {

/// Writes what `numpy.savez` does: an array for each leaf, under its dotted key. `load` reads it back with its batch
/// size. A reader sees all of the earlier file or all of the new one. Throws TypeError for a dtype that NumPy lacks,
/// and IoError if the library was built without libzip.
void save_npz(const TensorDict& td, const std::filesystem::path& path);

}  // namespace tensordict
