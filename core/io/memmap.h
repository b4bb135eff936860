#pragma once

// What reading and writing Python tensordict's memmap folders share.

#include <string>
#include <string_view>

namespace tensordict::detail::memmap {

constexpr const char* kMetaFile = "meta.json";
constexpr const char* kDataSuffix = ".memmap";
constexpr const char* kNamesField = "_names";
constexpr const char* kStackNameField = "stack_dim_name";
constexpr std::string_view kDtypePrefix = "torch.";
// A list, because Python takes a member that is an object for an entry, and passes over a list.
constexpr const char* kFolderVersionField = "_tensordict_cpp_version";
constexpr int kFolderVersion = 1;
// Python mostly counts a lazy stack's folders, and so cannot tell that the last one is lost.
constexpr const char* kMembersField = "_tensordict_cpp_members";
// In an entry of texts whose shape is not the batch size.
constexpr const char* kTextShapeField = "_tensordict_cpp_shape";

/// The file name that Python tensordict gives a key.
inline std::string escape(const std::string& name) {
  constexpr std::string_view kUnsafe = "/<>:\"|?*\\ %";
  constexpr std::string_view kDigits = "0123456789ABCDEF";
  const bool only_dots = name == "." || name == "..";
  std::string escaped;
  for (const char letter : name) {
    const auto code = static_cast<unsigned char>(letter);
    if (only_dots || code < 32 || code == 127 || kUnsafe.find(letter) != std::string_view::npos) {
      escaped += {'%', kDigits[code / 16], kDigits[code % 16]};
    } else {
      escaped += letter;
    }
  }
  return escaped;
}

}  // namespace tensordict::detail::memmap
