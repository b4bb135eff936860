#pragma once

#include <c10/util/SmallVector.h>

#include <cstddef>
#include <initializer_list>
#include <iosfwd>
#include <string>
#include <string_view>
#include <vector>

namespace tensordict {

/// The name of an entry: `"a"`, or a path through nested tensordicts such as `{"next", "obs"}`.
/// A string is always one literal name, dots included. An empty path or name throws KeyError.
class Key {
 public:
  Key(const char* name) : Key(std::string_view(name)) {}
  Key(const std::string& name) : Key(std::string_view(name)) {}
  Key(std::string_view name) { append(name); }
  Key(std::initializer_list<std::string_view> path);
  Key(const std::vector<std::string>& path);
  Key(std::nullptr_t) = delete;

  /// Splits at each dot, as configs and the command line do: `"next.obs"` gives `{"next", "obs"}`.
  static Key from_dotted(std::string_view text);

  /// The names joined by dots.
  std::string str() const;

  std::size_t size() const { return path_.size(); }
  const std::string& operator[](std::size_t position) const { return path_[position]; }
  const std::string& back() const { return path_.back(); }
  const std::string* begin() const { return path_.begin(); }
  const std::string* end() const { return path_.end(); }

  /// Whether this key is `prefix` or lies below it.
  bool starts_with(const Key& prefix) const;

  /// The key of `inner` inside the tensordict at `outer`.
  friend Key operator/(Key outer, const Key& inner) {
    outer.path_.append(inner.begin(), inner.end());
    return outer;
  }
  friend bool operator==(const Key& a, const Key& b) { return a.path_ == b.path_; }
  friend bool operator<(const Key& a, const Key& b) { return a.path_ < b.path_; }

 private:
  Key() = default;
  [[noreturn]] static void refuse_empty();
  void append(std::string_view name) {
    if (name.empty()) refuse_empty();
    path_.emplace_back(name);
  }

  c10::SmallVector<std::string, 2> path_;
};

/// A list of keys: `{"a", "b"}` is two keys and `{{"a", "b"}}` is one nested key.
using Keys = std::vector<Key>;

std::ostream& operator<<(std::ostream& stream, const Key& key);

}  // namespace tensordict
