#pragma once

// JSON from files that may be damaged. Errors are IoErrors without the file's name, which the caller adds.

#include <tensordict/core/support/shape.h>

#include <c10/core/ScalarType.h>
#include <nlohmann/json.hpp>

#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace tensordict::detail {

using Json = nlohmann::json;

/// The largest safetensors header or meta.json that is read.
constexpr std::size_t kMaxHeaderBytes = 100'000'000;

struct JsonObject {
  Json value;
  std::vector<std::string> order;  // of its members, as written
};

/// Refuses repeated members and deep nesting.
JsonObject parse_json_object(std::string_view text);

/// An object as Python's `json` writes it, which may hold any of its user's values. NaN, the infinities and numbers too
/// large for a double become empty objects, and half a surrogate pair becomes U+FFFD.
class PythonJson {
 public:
  explicit PythonJson(std::string_view text);
  PythonJson(const PythonJson&) = delete;
  PythonJson& operator=(const PythonJson&) = delete;

  const Json& value() const { return value_; }
  /// The names of the members of an object within `value()`, as written.
  const std::vector<std::string>& order(const Json& object) const { return orders_.at(&object); }

 private:
  using Orders = std::vector<std::vector<std::string>>;
  void take_orders(const Json& part, Orders::iterator& next);

  Json value_;
  std::unordered_map<const Json*, std::vector<std::string>> orders_;
};

/// The member `name`, which must be of the given type. `owner` says whose it is in an error.
const Json& json_member(const Json& object, const char* name, Json::value_t type, std::string_view owner);

/// A list of sizes, each 0 or more, whose product fits.
Shape json_shape(const Json& list, std::string_view owner);

/// The size of a tensor's data. Throws if that overflows.
std::size_t byte_count(at::IntArrayRef sizes, at::ScalarType dtype, std::string_view owner);

/// Compact JSON text. Throws if a string is not UTF-8.
std::string dump_json(const Json& value);

/// `bytes` with U+FFFD for each sequence that is not UTF-8.
std::string repair_utf8(const std::string& bytes);

/// Writes an object's members in the order given, which `Json` itself does not keep.
class ObjectWriter {
 public:
  void add(const std::string& name, const Json& value) { add_text(name, dump_json(value)); }
  /// Adds a value that is JSON text already.
  void add_text(const std::string& name, const std::string& text);
  std::string text() const { return "{" + members_ + "}"; }

 private:
  std::string members_;
};

}  // namespace tensordict::detail
