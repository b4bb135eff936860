#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace tensordict {

namespace detail {
/// The dtype that marks a leaf of texts. LibTorch computes nothing in it.
constexpr at::ScalarType kText = at::ScalarType::Bits1x8;
inline bool is_text(const at::Tensor& leaf) { return leaf.dtype() == kText; }
}  // namespace detail

/// Strings to put in a tensordict, one for each element of its batch: `td.set("name", Texts({"Oslo", "Lima"}))`.
/// They follow their rows through every operation on the batch, stay on the CPU, and are passed over by numeric ones.
class Texts {
 public:
  /// In row-major order. They take the shape of the batch that they are given to, and a single one fills it.
  explicit Texts(std::vector<std::string> strings) : strings_(std::move(strings)) {}
  explicit Texts(std::initializer_list<std::string> strings) : strings_(strings) {}
  /// Give the rows end to end. In braces of their own, two literals would be taken for the ends of one string.
  explicit Texts(std::initializer_list<std::initializer_list<const char*>> rows) = delete;
  explicit Texts(std::string string) : strings_{std::move(string)} {}
  /// With a shape of their own, which starts with the batch size as a tensor's does. Throws ShapeError unless it has
  /// as many elements as there are strings.
  Texts(std::vector<std::string> strings, at::IntArrayRef shape);

  const std::vector<std::string>& strings() const& { return strings_; }
  std::vector<std::string> strings() && { return std::move(strings_); }
  const std::optional<std::vector<int64_t>>& shape() const { return shape_; }

 private:
  std::vector<std::string> strings_;
  std::optional<std::vector<int64_t>> shape_;
};

}  // namespace tensordict
