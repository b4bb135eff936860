#include <tensordict/core/index/row_kernel.h>
#include <tensordict/core/io/protobuf.h>
#include <tensordict/nn/onnx/network.h>

#include <ATen/ATen.h>

#include <algorithm>
#include <set>

namespace tensordict::detail::onnx {
namespace {

std::string_view bytes_of(const at::Tensor& dense) {
  return {static_cast<const char*>(dense.const_data_ptr()), dense.nbytes()};
}

std::size_t hash_of(const at::Tensor& dense) { return std::hash<std::string_view>()(bytes_of(dense)); }

at::ScalarType result_dtype(std::string_view type, const Values& inputs, std::size_t position) {
  static const std::set<std::string_view> kTests{"Equal", "Greater", "GreaterOrEqual", "IsNaN", "Less", "LessOrEqual"};
  if (kTests.contains(type)) return at::kBool;
  if (type == "Shape" || type == "ArgMax" || type == "ArgMin" || (type == "TopK" && position == 1)) return at::kLong;
  return inputs[type == "Where" ? 1 : 0].dtype;
}

}  // namespace

Value Value::to(at::ScalarType other) const { return network->cast(*this, other); }

Value Value::number(const at::Scalar& scalar) const {
  return network->constant(at::scalar_tensor(scalar, scalar.type()).to(dtype));
}

Value Value::ints(at::IntArrayRef list) const { return network->constant(at::tensor(list, at::kLong)); }

Value Network::add_input(Port port, at::ScalarType dtype) {
  inputs_.push_back({std::move(port), new_value(dtype)});
  return inputs_.back().value;
}

void Network::add_output(Port port, Value value) {
  // A value has one name, and only a node can write an output.
  const auto is_taken = [&](const auto& holder) { return holder.value.id == value.id; };
  while (std::ranges::any_of(inputs_, is_taken) || std::ranges::any_of(outputs_, is_taken) ||
         std::ranges::any_of(constants_, is_taken)) {
    value = add_node("Identity", {value}, {}, 1)[0];
  }
  outputs_.push_back({std::move(port), value});
}

void Network::name_weight(const at::Tensor& weight, const std::string& name) {
  if (weight.has_storage()) weight_names_.try_emplace({weight.const_data_ptr(), weight.numel()}, name);
}

Value Network::find_constant(const at::Tensor& tensor) const {
  const at::Tensor dense = as_raw(tensor);
  for (auto [at, end] = constants_by_hash_.equal_range(hash_of(dense)); at != end; ++at) {
    const Constant& known = constants_[at->second];
    if (known.value.dtype == dense.scalar_type() && known.tensor.sizes() == dense.sizes() &&
        bytes_of(as_raw(known.tensor)) == bytes_of(dense)) {
      return known.value;
    }
  }
  return {};
}

Value Network::constant(const at::Tensor& tensor) {
  check_fits_file(tensor.nbytes());
  if (const Value known = find_constant(tensor); known.defined()) return known;
  if (const Value known = tensor.dim() == 2 ? find_constant(tensor.t()) : Value(); known.defined()) {
    return add_node("Transpose", {known}, {{"perm", std::vector<int64_t>{1, 0}}}, 1)[0];
  }
  std::string name = "constant";
  if (const auto named = weight_names_.find({tensor.const_data_ptr(), tensor.numel()}); named != weight_names_.end()) {
    name = named->second + (tensor.is_contiguous() ? "" : "_transposed");
  }
  constants_by_hash_.emplace(hash_of(as_raw(tensor)), constants_.size());
  constants_.push_back({new_value(tensor.scalar_type()), tensor, std::move(name)});
  return constants_.back().value;
}

Values Network::add_node(std::string_view type, const Values& inputs, const Attributes& attributes, std::size_t count) {
  Node node{std::string(type), inputs, {}, {}};
  while (!node.inputs.back().defined()) node.inputs.pop_back();
  for (const Attribute& attribute : attributes) node.attributes += bytes_field(5, attribute.bytes);
  if (!type.starts_with("Random")) {
    std::string content = c10::str(type, ' ', count);
    for (const Value& input : inputs) content += c10::str(' ', input.id);
    const auto [known, is_new] = nodes_by_content_.try_emplace(content + ':' + node.attributes, nodes_.size());
    if (!is_new) return nodes_[known->second].results;
  }
  for (std::size_t i = 0; i < count; ++i) node.results.push_back(new_value(result_dtype(type, inputs, i)));
  return nodes_.emplace_back(std::move(node)).results;
}

Value Network::cast(Value value, at::ScalarType dtype) {
  if (value.dtype == dtype) return value;
  return {this, add_node("Cast", {value}, {{"to", element_type(dtype)}}, 1)[0].id, dtype};
}

}  // namespace tensordict::detail::onnx
