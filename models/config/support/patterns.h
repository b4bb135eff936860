#pragma once

#include <fnmatch.h>

#include <string>

namespace tensordict::detail {

/// Whether `pattern`, with the shell's `*`, `?` and `[...]`, fits a weight's dotted name or that of a module around it.
inline bool fits_pattern(const std::string& name, const std::string& pattern) {
  return fnmatch(pattern.c_str(), name.c_str(), 0) == 0 || fnmatch((pattern + ".*").c_str(), name.c_str(), 0) == 0;
}

}  // namespace tensordict::detail
