// A network as the messages of onnx.proto, whose field numbers the comments give.

#include <tensordict/core/io/files.h>
#include <tensordict/core/io/protobuf.h>
#include <tensordict/core/support/dtype.h>
#include <tensordict/core/support/message.h>
#include <tensordict/nn/onnx/network.h>

#include <algorithm>
#include <limits>
#include <ranges>
#include <unordered_set>

namespace tensordict::detail::onnx {
namespace {

// Those of ONNX 1.13.
constexpr int64_t kIrVersion = 8;
constexpr int64_t kOpset = 18;

// AttributeProto: name = 1, type = 20, and by the type f = 2, i = 3, s = 4 or ints = 8.
std::string attribute_head(std::string_view name, int64_t type) {
  return bytes_field(1, name) + integer_field(20, type);
}

// ValueInfoProto: name = 1, type = 2. TypeProto: tensor_type = 1, with elem_type = 1 and shape = 2.
// TensorShapeProto: dim = 1, each with dim_value = 1 or dim_param = 2.
std::string value_info(const std::string& name, at::ScalarType dtype, const Network::Port& port) {
  std::string shape;
  for (const auto& [size, symbol] : port.shape) {
    shape += bytes_field(1, size >= 0 ? integer_field(1, size) : symbol.empty() ? "" : bytes_field(2, symbol));
  }
  return bytes_field(1, name) +
         bytes_field(2, bytes_field(1, integer_field(1, element_type(dtype)) + bytes_field(2, shape)));
}

// All of an initializer but its elements. TensorProto: dims = 1, data_type = 2, name = 8, raw_data = 9.
std::string initializer_head(const std::string& name, const at::Tensor& tensor) {
  std::string head;
  for (const int64_t size : tensor.sizes()) head += integer_field(1, size);
  head += integer_field(2, element_type(tensor.scalar_type())) + bytes_field(8, name) + field_head(9, tensor.nbytes());
  return field_head(5, head.size() + tensor.nbytes()) + head;
}

}  // namespace

Attribute::Attribute(std::string_view name, double value)
    : bytes(attribute_head(name, 1) + float_field(2, static_cast<float>(value))) {}
Attribute::Attribute(std::string_view name, int64_t value) : bytes(attribute_head(name, 2) + integer_field(3, value)) {}
Attribute::Attribute(std::string_view name, std::string_view value)
    : bytes(attribute_head(name, 3) + bytes_field(4, value)) {}
Attribute::Attribute(std::string_view name, const std::vector<int64_t>& values) : bytes(attribute_head(name, 7)) {
  for (const int64_t value : values) bytes += integer_field(8, value);
}

int64_t element_type(at::ScalarType dtype) {
  static const std::map<at::ScalarType, int64_t> kNumbers{
      {at::kFloat, 1},   {at::kByte, 2},    {at::kChar, 3},     {at::kUInt16, 4}, {at::kShort, 5},
      {at::kInt, 6},     {at::kLong, 7},    {at::kBool, 9},     {at::kHalf, 10},  {at::kDouble, 11},
      {at::kUInt32, 12}, {at::kUInt64, 13}, {at::kBFloat16, 16}};
  const auto found = kNumbers.find(dtype);
  if (found == kNumbers.end()) fail<TypeError>("no ONNX operation takes ", dtype_name(dtype));
  return found->second;
}

void check_fits_file(std::size_t bytes) {
  if (bytes <= std::numeric_limits<int32_t>::max()) return;
  fail<Error>("an ONNX file holds less than 2 GiB, and this model needs at least ", bytes,
              " bytes; export a part of it, or convert it to float16");
}

std::vector<bool> Network::needed_values() const {
  std::vector<bool> needed(value_count_);
  for (const Connection& output : outputs_) needed[output.value.id] = true;
  for (const Node& node : std::views::reverse(nodes_)) {
    if (std::ranges::none_of(node.results, [&](const Value& result) { return needed[result.id]; })) continue;
    for (const Values* values : {&node.inputs, &node.results}) {
      for (const Value& value : *values) {
        if (value.defined()) needed[value.id] = true;
      }
    }
  }
  return needed;
}

std::vector<std::string> Network::value_names() const {
  std::vector<std::string> names(value_count_);
  std::unordered_set<std::string> taken;
  const auto claim = [&](const Value& value, std::string name) {
    if (!names[value.id].empty()) return;
    while (!taken.insert(name).second) name += '_' + std::to_string(value.id);
    names[value.id] = std::move(name);
  };
  for (const auto& [port, value] : inputs_) claim(value, port.name);
  for (const auto& [port, value] : outputs_) {
    if (!taken.contains(port.name)) claim(value, port.name);
  }
  for (const auto& [port, value] : outputs_) claim(value, port.name + "_out");
  for (const Constant& constant : constants_) claim(constant.value, constant.name);
  for (const Node& node : nodes_) {
    for (const Value& result : node.results) claim(result, node.type);
  }
  return names;
}

void Network::write(const std::filesystem::path& path) const {
  const std::vector<bool> needed = needed_values();
  const std::vector<std::string> names = value_names();

  // GraphProto: node = 1, name = 2, initializer = 5, input = 11, output = 12.
  std::string graph;
  for (const Node& node : nodes_) {
    if (!needed[node.results[0].id]) continue;
    // NodeProto: input = 1, output = 2, name = 3, op_type = 4, attribute = 5.
    std::string fields;
    for (const Value& input : node.inputs) fields += bytes_field(1, input.defined() ? names[input.id] : "");
    for (const Value& result : node.results) fields += bytes_field(2, names[result.id]);
    fields += bytes_field(3, names[node.results[0].id]) + bytes_field(4, node.type) + node.attributes;
    graph += bytes_field(1, fields);
  }
  graph += bytes_field(2, "model");
  for (const auto& [port, value] : inputs_) graph += bytes_field(11, value_info(names[value.id], value.dtype, port));
  for (const auto& [port, value] : outputs_) graph += bytes_field(12, value_info(names[value.id], value.dtype, port));

  // The weights come last, straight from their tensors.
  std::vector<std::pair<std::string, at::Tensor>> initializers;
  std::size_t size = graph.size();
  for (const Constant& constant : constants_) {
    if (!needed[constant.value.id]) continue;
    initializers.emplace_back(initializer_head(names[constant.value.id], constant.tensor), constant.tensor);
    size += initializers.back().first.size() + constant.tensor.nbytes();
  }
  // ModelProto: ir_version = 1, producer_name = 2, graph = 7, opset_import = 8, which has version = 2.
  const std::string head = integer_field(1, kIrVersion) + bytes_field(2, "tensordict-cpp") +
                           bytes_field(8, integer_field(2, kOpset)) + field_head(7, size);
  check_fits_file(head.size() + size);

  Scratch scratch(path, Scratch::Sort::File);
  FileWriter writer(scratch.path(), path);
  writer.write(head + graph);
  for (const auto& [start, tensor] : initializers) {
    writer.write(start);
    writer.write(tensor);
  }
  writer.finish();
  scratch.publish();
}

}  // namespace tensordict::detail::onnx
