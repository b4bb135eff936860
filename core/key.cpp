#include <tensordict/core/error.h>
#include <tensordict/core/key.h>

#include <algorithm>
#include <ostream>

namespace tensordict {

Key::Key(std::initializer_list<std::string_view> path) {
  if (path.size() == 0) refuse_empty();
  for (const std::string_view name : path) append(name);
}

Key::Key(const std::vector<std::string>& path) {
  if (path.empty()) refuse_empty();
  path_.reserve(path.size());
  for (const std::string& name : path) append(name);
}

Key Key::from_dotted(std::string_view text) {
  Key key;
  for (std::size_t start = 0; start <= text.size();) {
    const std::size_t stop = std::min(text.find('.', start), text.size());
    if (stop == start) throw KeyError("key \"" + std::string(text) + "\" has an empty name");
    key.append(text.substr(start, stop - start));
    start = stop + 1;
  }
  return key;
}

std::string Key::str() const {
  std::string text;
  for (const std::string& name : path_) text.append(text.empty() ? "" : ".").append(name);
  return text;
}

bool Key::starts_with(const Key& prefix) const {
  return prefix.size() <= size() && std::equal(prefix.begin(), prefix.end(), begin());
}

void Key::refuse_empty() { throw KeyError("a key needs at least one name, and no name may be empty"); }

std::ostream& operator<<(std::ostream& stream, const Key& key) { return stream << key.str(); }

}  // namespace tensordict
