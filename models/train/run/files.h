#pragma once

// A run knows the files that its config names by their contents, so that they may move but not change.

#include <tensordict/models/config/kept.h>

#include <filesystem>
#include <map>

namespace tensordict::detail {

/// By their fields, such as "env.path".
using NamedFiles = std::map<std::string, std::filesystem::path>;

/// All that has been read as a path, unless a resumed run may change it.
NamedFiles files_named_in(const Config& root, const KeptFiles& kept);

/// What tells a file, or a folder with all in it, from another. Empty if it is missing, empty or a folder that is
/// large.
std::string digest_of(const std::filesystem::path& path);
inline bool is_folders_digest(const std::string& digest) { return digest.starts_with('d'); }

/// By their fields, and as the text that a checkpoint holds.
using FileDigests = std::map<std::string, std::string>;
std::string write_digests(const FileDigests& digests);
FileDigests read_digests(const std::string& text);

}  // namespace tensordict::detail
