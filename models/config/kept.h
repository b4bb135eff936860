#pragma once

// Files that a model cannot be built without. A run's folder keeps a copy of each, which its config then stands for.

#include <tensordict/models/config/config.h>

#include <map>

namespace tensordict::detail {

/// Where each was read from, by the name of its copy.
using KeptFiles = std::map<std::string, std::filesystem::path>;

/// The folder of the copies, inside a run's.
constexpr const char* kRunFiles = "files";

/// The file to read for the path in `value`: the copy beside the config if there is one. Adds it to `kept`.
std::filesystem::path keep_file(const Config& value, KeptFiles& kept);

struct ConfigNode;
/// The file that has been read for any path.
std::filesystem::path file_read_for(const ConfigNode& node, const KeptFiles& kept);

}  // namespace tensordict::detail
