#include <tensordict/core/io/files.h>
#include <tensordict/models/config/node.h>
#include <tensordict/models/data/fingerprint.h>
#include <tensordict/models/train/run/files.h>

#include <set>
#include <sstream>

namespace tensordict::detail {
namespace {

void list_named_files(const ConfigNode& node, const KeptFiles& kept, NamedFiles& files) {
  if (node.read_as_path && node.path() != "train.init") files.emplace(node.path(), file_read_for(node, kept));
  for (const ConfigNode& child : node.children) {
    if (std::ranges::count(node.may_change, child.name) == 0) list_named_files(child, kept, files);
  }
}

/// A config may name any folder, even the one above all of a user's work, so there are limits.
std::string digest_of_folder(const std::filesystem::path& folder) {
  constexpr std::size_t kMostEntries = 10'000;
  constexpr std::uintmax_t kMostBytes = 1U << 28U;
  std::set<std::filesystem::path> files;
  std::uintmax_t bytes = 0;
  std::size_t entries = 0;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
    if (entry.is_regular_file()) bytes += std::filesystem::file_size(*files.insert(entry.path()).first);
    if (++entries > kMostEntries || bytes > kMostBytes) return {};
  }
  BulkHash hash;
  for (const std::filesystem::path& file : files)
    hash.add(file.lexically_relative(folder).string()).add(digest_of(file));
  return files.empty() ? "" : "d" + hash.str();
}

}  // namespace

NamedFiles files_named_in(const Config& root, const KeptFiles& kept) {
  NamedFiles files;
  list_named_files(ConfigAccess::node(root), kept, files);
  return files;
}

std::string digest_of(const std::filesystem::path& path) {
  try {
    if (std::filesystem::is_directory(path)) return digest_of_folder(path);
    if (!std::filesystem::is_regular_file(path) || std::filesystem::is_empty(path)) return {};
    return BulkHash().add(Mapping::of_file(path, false)->text()).str();
  } catch (const std::exception&) {
    return {};  // Whatever needs the file says what is wrong with it.
  }
}

std::string write_digests(const FileDigests& digests) {
  std::string text;
  for (const auto& [field, digest] : digests) text += c10::str(digest, " ", field, "\n");
  return text;
}

FileDigests read_digests(const std::string& text) {
  FileDigests digests;
  std::istringstream lines(text);
  for (std::string digest, field; std::getline(lines, digest, ' ') && std::getline(lines, field);)
    digests[field] = digest;
  return digests;
}

}  // namespace tensordict::detail
