#include <tensordict/core/io/json.h>

#include <unordered_set>

namespace tensordict::detail {
namespace {

/// A first pass that builds nothing. The library's own parser callback takes quadratic time on large objects.
class Inspector : public nlohmann::json_sax<Json> {
 public:
  explicit Inspector(std::size_t max_depth) : max_depth_(max_depth) {}

  bool start_object(std::size_t /*size*/) override {
    orders.emplace_back();
    return open();
  }
  bool start_array(std::size_t /*size*/) override { return open(); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }
  bool key(string_t& name) override {
    if (!open_.back().seen.insert(name).second) fail<IoError>(quote(name), " appears twice");
    orders[open_.back().objects - 1].push_back(name);
    return true;
  }
  bool parse_error(std::size_t position, const std::string& /*token*/, const Json::exception& /*error*/) override {
    fail<IoError>("the JSON is malformed at byte ", position);
  }
  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(number_integer_t /*value*/) override { return true; }
  bool number_unsigned(number_unsigned_t /*value*/) override { return true; }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return true; }
  bool string(string_t& /*value*/) override { return true; }
  bool binary(binary_t& /*value*/) override { return true; }

  /// The names in each object, the objects being in the order in which they start.
  std::vector<std::vector<std::string>> orders;

 private:
  bool open() {
    if (open_.size() == max_depth_) fail<IoError>("the JSON nests more than ", max_depth_, " levels deep");
    open_.push_back({orders.size(), {}});
    return true;
  }
  bool close() {
    open_.pop_back();
    return true;
  }

  struct Level {
    std::size_t objects;  // that have started, this one included
    std::unordered_set<std::string> seen;
  };
  std::size_t max_depth_;
  std::vector<Level> open_;
};

/// Whether `text` starts with the escape of a surrogate whose second digit is one of `digits`.
bool starts_with_surrogate(std::string_view text, std::string_view digits) {
  constexpr std::size_t kLength = 6;
  return text.size() >= kLength && (text.starts_with("\\ud") || text.starts_with("\\uD")) &&
         digits.find(text[3]) != std::string_view::npos;
}

/// Mends the string that opens at `start`, and returns the place after it.
std::size_t mend_string(std::string& text, std::size_t start) {
  constexpr std::string_view kFirstHalf = "89abAB";
  constexpr std::string_view kSecondHalf = "cdefCDEF";
  std::size_t at = start + 1;
  while (at < text.size() && text[at] != '"') {
    const std::string_view rest = std::string_view(text).substr(at);
    if (rest[0] != '\\') {
      ++at;
    } else if (starts_with_surrogate(rest, kFirstHalf) && starts_with_surrogate(rest.substr(6), kSecondHalf)) {
      at += 12;
    } else {
      if (starts_with_surrogate(rest, kFirstHalf) || starts_with_surrogate(rest, kSecondHalf))
        text.replace(at + 2, 4, "fffd");
      at += 2;
    }
  }
  return at + 1;
}

/// Python's JSON as standard JSON of the same length, so that an error's position holds for both.
std::string standard_json(std::string text) {
  constexpr std::size_t kLongestNumber = 300;
  for (std::size_t at = 0; at < text.size();) {
    if (text[at] == '"') {
      at = mend_string(text, at);
      continue;
    }
    const std::size_t end = std::min(text.find_first_of("\"{}[],: \t\r\n", at), text.size());
    const std::string_view word = std::string_view(text).substr(at, end - at);
    if (word == "NaN" || word == "Infinity" || word == "-Infinity" ||
        (word.size() > kLongestNumber && word.find_first_not_of("-0123456789") == std::string_view::npos)) {
      text.replace(at, word.size(), std::string("{}").append(word.size() - 2, ' '));
    }
    at = std::max(end, at + 1);
  }
  return text;
}

}  // namespace

JsonObject parse_json_object(std::string_view text) {
  constexpr std::size_t kMaxDepth = 64;
  Inspector inspector(kMaxDepth);
  Json::sax_parse(text, &inspector);
  Json value = Json::parse(text);
  if (!value.is_object()) fail<IoError>("the JSON is not an object");
  return {std::move(value), std::move(inspector.orders[0])};
}

PythonJson::PythonJson(std::string_view text) {
  // Python describes each level of a tensordict in three of JSON.
  constexpr std::size_t kMaxDepth = 400;
  const std::string standard = standard_json(std::string(text));
  Inspector inspector(kMaxDepth);
  Json::sax_parse(standard, &inspector);
  value_ = Json::parse(standard);
  if (!value_.is_object()) fail<IoError>("the JSON is not an object");
  auto next = inspector.orders.begin();
  take_orders(value_, next);
}

void PythonJson::take_orders(const Json& part, Orders::iterator& next) {
  if (part.is_array()) {
    for (const Json& item : part) take_orders(item, next);
  } else if (part.is_object()) {
    for (const std::string& name : orders_[&part] = std::move(*next++)) take_orders(part[name], next);
  }
}

const Json& json_member(const Json& object, const char* name, Json::value_t type, std::string_view owner) {
  const auto found = object.find(name);
  if (found == object.end() || found->type() != type) {
    fail<IoError>(owner, " needs a member ", quote(name), " of type ", Json(type).type_name());
  }
  return *found;
}

Shape json_shape(const Json& list, std::string_view owner) {
  constexpr std::size_t kMaxDims = 64;
  if (!list.is_array() || list.size() > kMaxDims)
    fail<IoError>(owner, " needs a shape of at most ", kMaxDims, " sizes");
  Shape shape;
  for (const Json& size : list) {
    if (!size.is_number_unsigned() || size.get<int64_t>() < 0) fail<IoError>(owner, " has a size that is not a count");
    shape.push_back(size.get<int64_t>());
  }
  byte_count(shape, at::kByte, owner);
  return shape;
}

std::size_t byte_count(at::IntArrayRef sizes, at::ScalarType dtype, std::string_view owner) {
  auto bytes = static_cast<int64_t>(c10::elementSize(dtype));
  for (const int64_t size : sizes) {
    if (__builtin_mul_overflow(bytes, std::max<int64_t>(size, 1), &bytes)) {
      fail<IoError>(owner, " has the shape ", sizes, ", which is too large");
    }
  }
  return std::ranges::find(sizes, 0) != sizes.end() ? 0 : static_cast<std::size_t>(bytes);
}

std::string dump_json(const Json& value) {
  try {
    return value.dump();
  } catch (const Json::type_error&) {
    fail<IoError>(value.dump(-1, ' ', false, Json::error_handler_t::replace).substr(0, 200), " is not valid UTF-8");
  }
}

std::string repair_utf8(const std::string& bytes) {
  return Json::parse(Json(bytes).dump(-1, ' ', false, Json::error_handler_t::replace)).get<std::string>();
}

void ObjectWriter::add_text(const std::string& name, const std::string& text) {
  members_.append(members_.empty() ? "" : ",").append(dump_json(name)).append(":").append(text);
}

}  // namespace tensordict::detail
