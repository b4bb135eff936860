#pragma once

// Keeps a program's output from taking the place of a file that is still needed.

#include <filesystem>
#include <string>
#include <vector>

namespace tensordict {

/// Throws IoError if writing `output` would replace a file of any run, one of `sources`, or a part of one. Links are
/// followed. A source that is a config, a run or a checkpoint also stands for the files that its config names, with
/// `overrides` and without. Empty and missing sources are passed over, and so is an empty `output`.
void check_output(const std::filesystem::path& output, const std::vector<std::filesystem::path>& sources,
                  const std::vector<std::string>& overrides = {});

}  // namespace tensordict
