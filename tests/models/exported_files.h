#pragma once

// The programs that tests/fixtures/exported/make.py wrote, and their members.

#include <tensordict/core/io/zip.h>

#include <map>

namespace tensordict::testing {

inline std::filesystem::path exported_file(const std::string& name, const std::string& version = "2.16") {
  return std::filesystem::absolute("tests/fixtures/exported") / version / (name + ".pt2");
}

/// By their names below the archive's one folder.
using Members = std::map<std::string, std::string>;

inline Members read_members(const std::filesystem::path& file) {
  Members members;
  detail::read_zip(file, [&](const detail::ZipMember& member) {
    constexpr std::size_t kLargest = 1 << 20;
    std::string& bytes = members[member.name.substr(member.name.find('/') + 1)];
    bytes.resize(std::min(member.size, kLargest));
    member.read(std::as_writable_bytes(std::span(bytes)));
  });
  return members;
}

inline void write_members(const std::filesystem::path& file, const Members& members) {
  std::vector<detail::ZipSource> sources;
  for (const auto& [name, bytes] : members) sources.push_back({"net/" + name, {bytes}});
  detail::write_zip(file, sources, "");
}

}  // namespace tensordict::testing
