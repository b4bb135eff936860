#pragma once

#include <string>
#include <vector>

namespace tensordict::detail {

/// Lines of text as a DOT string.
inline std::string dot_text(const std::vector<std::string>& lines) {
  std::string text;
  for (const std::string& line : lines) {
    if (!text.empty()) text += "\\n";
    for (const char c : line) {
      if (c == '"' || c == '\\') text += '\\';
      text += static_cast<unsigned char>(c) < ' ' ? ' ' : c;
      if (c == '&') text += "amp;";
    }
  }
  return '"' + text + '"';
}

}  // namespace tensordict::detail
