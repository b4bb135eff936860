#pragma once

#include <tensordict/core/support/message.h>

#include <filesystem>

namespace tensordict::detail {

/// "cannot open PATH: " and the system's own words for `code`.
inline std::string describe_failure(std::string_view doing, const std::filesystem::path& path, int code) {
  return c10::str("cannot ", doing, " ", path.string(), ": ", std::generic_category().message(code));
}

[[noreturn]] inline void fail_on(std::string_view doing, const std::filesystem::path& path, int code) {
  throw IoError(describe_failure(doing, path, code));
}

/// Whether something exists. Throws IoError if the system does not tell, rather than take that for a no.
inline bool is_there(const std::filesystem::path& path) {
  std::error_code error;
  const bool found = std::filesystem::exists(path, error);
  if (error) fail_on("open", path, error.value());
  return found;
}

}  // namespace tensordict::detail
