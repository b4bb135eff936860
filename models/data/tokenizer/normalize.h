#pragma once

// Unicode's normal forms, which give one spelling to an accented letter.

#include <cstdint>
#include <string>
#include <string_view>

namespace tensordict::detail {

enum class NormalForm : std::uint8_t { Composed, Decomposed };  // NFC and NFD

/// Whether this build has utf8proc.
bool can_normalize();
constexpr const char* kInstallUtf8proc =
    "Unicode normalisation needs utf8proc, which this build lacks; install it (libutf8proc on conda-forge, "
    "libutf8proc-dev on Debian) and build again";

/// Throws ConfigError if that takes utf8proc and this build lacks it, or if the text is not UTF-8.
std::string normalize(std::string_view text, NormalForm form);

/// The length of a start of `text`, of about `bytes`, that is normalised alike whatever follows it.
std::size_t normalizable_start(std::string_view text, std::size_t bytes);

}  // namespace tensordict::detail
