#pragma once

// JSON from files that may be damaged. Errors are IoErrors without the file's name, which the caller adds.

#include <tensordict/core/support/shape.h>

#include <c10/core/ScalarType.h>
#include <nlohmann/json.hpp>

#include <string>
#include <string_view>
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
  void add(const std::string& name, const Json& value);
  std::string text() const { return "{" + members_ + "}"; }

 private:
  std::string members_;
};

}  // namespace tensordict::detail
