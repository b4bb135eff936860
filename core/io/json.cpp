#include <tensordict/core/io/json.h>

#include <unordered_set>

namespace tensordict::detail {
namespace {

/// A first pass that builds nothing. The library's own parser callback takes quadratic time on large objects.
class Inspector : public nlohmann::json_sax<Json> {
 public:
  bool start_object(std::size_t /*size*/) override { return open(); }
  bool start_array(std::size_t /*size*/) override { return open(); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }
  bool key(string_t& name) override {
    if (!seen_.back().insert(name).second) fail<IoError>(quote(name), " appears twice");
    if (seen_.size() == 1) order.push_back(name);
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

  std::vector<std::string> order;

 private:
  bool open() {
    constexpr std::size_t kMaxDepth = 64;
    if (seen_.size() == kMaxDepth) fail<IoError>("the JSON nests more than ", kMaxDepth, " levels deep");
    seen_.emplace_back();
    return true;
  }
  bool close() {
    seen_.pop_back();
    return true;
  }

  std::vector<std::unordered_set<std::string>> seen_;
};

}  // namespace

JsonObject parse_json_object(std::string_view text) {
  Inspector inspector;
  Json::sax_parse(text, &inspector);
  JsonObject object{Json::parse(text), std::move(inspector.order)};
  if (!object.value.is_object()) fail<IoError>("the JSON is not an object");
  return object;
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

void ObjectWriter::add(const std::string& name, const Json& value) {
  members_.append(members_.empty() ? "" : ",").append(dump_json(name)).append(":").append(dump_json(value));
}

}  // namespace tensordict::detail
