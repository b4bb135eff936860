#pragma once

#include <string>

namespace tensordict::detail {

/// Unlike `std::tolower`, the same in every locale.
inline std::string ascii_lower(std::string text) {
  for (char& letter : text) letter = letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
  return text;
}

}  // namespace tensordict::detail
