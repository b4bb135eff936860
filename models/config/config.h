#pragma once

#include <tensordict/core/error.h>
#include <tensordict/core/key.h>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

namespace tensordict {

namespace detail {
struct ConfigNode;
struct ConfigAccess;
}  // namespace detail

/// A cheap handle on one value of a config: a mapping, a list or a scalar. It remembers which fields were asked for,
/// so a field that nothing reads is reported as unknown. Every failure is a ConfigError with `file:line:column`.
///
/// `T` is one of bool, int64_t, double, std::string, Key (dotted), at::ScalarType, std::filesystem::path (relative
/// to the file that gave it, or to the working directory in an override), or a std::vector of int64_t, double,
/// std::string or Key.
class Config {
 public:
  /// Whether this mapping has `field`, with a value other than null.
  bool has(const std::string& field) const;

  template <class T>
  T get(const std::string& field) const {
    return child(field).as<T>();
  }
  template <class T>
  T get(const std::string& field, T fallback) const {
    return has(field) ? get<T>(field) : std::move(fallback);
  }
  /// An integer of at least `least`.
  int64_t get_count(const std::string& field, int64_t fallback, int64_t least = 1) const;
  /// An integer of at least 1 that must be given.
  int64_t get_count(const std::string& field) const;
  /// A number from `least` to `most`.
  double get_within(const std::string& field, double fallback, double least, double most) const;
  /// One of `choices`, the first of which is the default.
  std::string get_choice(const std::string& field, const std::vector<std::string>& choices) const;

  /// The value of `field`, which must be there.
  Config child(const std::string& field) const;
  /// The mapping at `field`, or an empty one if it is left out.
  Config section(const std::string& field) const;
  /// The names in this mapping, in order.
  std::vector<std::string> fields() const;
  /// The elements of this list.
  std::vector<Config> elements() const;
  /// This scalar or list.
  template <class T>
  T as() const;

  /// Throws a ConfigError that points at this value, or at `field` if it is there.
  [[noreturn]] void fail(const std::string& message) const;
  [[noreturn]] void fail(const std::string& field, const std::string& message) const;

 private:
  friend struct detail::ConfigAccess;
  explicit Config(std::shared_ptr<const detail::ConfigNode> node) : node_(std::move(node)) {}

  std::shared_ptr<const detail::ConfigNode> node_;
};

}  // namespace tensordict
