#pragma once

#include <filesystem>
#include <string>

namespace tensordict::detail {

/// `given` if that exists, and otherwise the sample config of that name ("transformer" or "transformer.yaml") that
/// came with the program. Throws IoError for a name that is neither.
std::filesystem::path find_config(const std::string& given);

}  // namespace tensordict::detail
