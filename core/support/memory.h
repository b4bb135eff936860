#pragma once

#include <cstddef>
#include <string_view>

namespace tensordict::detail {

/// Checking reads files of the system, which is not worth it for less than this.
constexpr std::size_t kBytesWorthChecking = std::size_t{32} << 20;

/// The bytes that this process holds, without mapped files, which the system can drop. Zero where there is no /proc.
double memory_in_use();

/// Throws ConfigError if `bytes` more would fill over nine tenths of the memory that this process can have. The system
/// grants more than it has, so three extra zeros in a size would otherwise get the process killed without a word.
/// The message starts with `subject`.
void check_memory(double bytes, std::string_view subject = "it");

}  // namespace tensordict::detail
