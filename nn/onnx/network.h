#pragma once

// An ONNX graph, built node by node. Knows nothing of ATen's operations.

#include <ATen/core/Tensor.h>

#include <concepts>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace tensordict::detail::onnx {

class Network;

/// A tensor of a network. The default is an optional input that is left out.
struct Value {
  Network* network = nullptr;
  int id = -1;
  at::ScalarType dtype = at::kFloat;

  bool defined() const { return network != nullptr; }
  bool is_floating() const { return at::isFloatingType(dtype); }
  Value to(at::ScalarType other) const;
  /// Constants beside this value: a number of its dtype, and a vector of int64.
  Value number(const at::Scalar& scalar) const;
  Value ints(at::IntArrayRef list) const;
};
using Values = std::vector<Value>;

/// An AttributeProto, encoded.
struct Attribute {
  Attribute(std::string_view name, std::integral auto value) : Attribute(name, static_cast<int64_t>(value)) {}
  Attribute(std::string_view name, int64_t value);
  Attribute(std::string_view name, double value);
  Attribute(std::string_view name, std::string_view value);
  Attribute(std::string_view name, const std::vector<int64_t>& values);

  std::string bytes;
};
using Attributes = std::vector<Attribute>;

/// TensorProto's number for a dtype. Throws TypeError if it has none.
int64_t element_type(at::ScalarType dtype);
/// Throws Error if a file cannot hold that many bytes.
void check_fits_file(std::size_t bytes);

class Network {
 public:
  /// An input or an output.
  struct Port {
    /// Of this `size` if that is not negative, and otherwise dynamic, with or without a `name`.
    struct Dimension {
      int64_t size = -1;
      std::string name{};
    };
    std::string name;
    std::vector<Dimension> shape;
  };

  Network() = default;
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;
  ~Network() = default;

  Value add_input(Port port, at::ScalarType dtype);
  void add_output(Port port, Value value);
  /// Has a constant that is `weight`, or its transpose, take this name.
  void name_weight(const at::Tensor& weight, const std::string& name);
  /// Equal tensors are stored once, and so are a matrix and its transpose. The tensor is not copied.
  Value constant(const at::Tensor& tensor);
  /// A node with `count` results, unless the network has that very node already.
  Values add_node(std::string_view type, const Values& inputs, const Attributes& attributes, std::size_t count);
  Value cast(Value value, at::ScalarType dtype);

  /// Leaves out what no output needs. A reader sees the earlier file or all of the new one.
  void write(const std::filesystem::path& path) const;

 private:
  struct Node {
    std::string type;
    Values inputs;
    std::string attributes;  // as fields of a NodeProto
    Values results;
  };
  struct Constant {
    Value value;
    at::Tensor tensor;
    std::string name;
  };
  struct Connection {
    Port port;
    Value value;
  };

  Value new_value(at::ScalarType dtype) { return {this, value_count_++, dtype}; }
  Value find_constant(const at::Tensor& tensor) const;
  std::vector<bool> needed_values() const;
  std::vector<std::string> value_names() const;

  int value_count_ = 0;
  std::vector<Connection> inputs_;
  std::vector<Connection> outputs_;
  std::vector<Constant> constants_;
  std::vector<Node> nodes_;
  std::unordered_multimap<std::size_t, std::size_t> constants_by_hash_;
  std::unordered_map<std::string, std::size_t> nodes_by_content_;
  std::map<std::pair<const void*, int64_t>, std::string> weight_names_;  // by address and number of elements
};

}  // namespace tensordict::detail::onnx
