#pragma once

// Shorthand for the nodes that translations are written in. ONNX promotes nothing, so operands must share a dtype.

#include <tensordict/nn/onnx/network.h>

#include <limits>

namespace tensordict::detail::onnx {

using Axes = std::vector<int64_t>;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr int64_t kEnd = std::numeric_limits<int64_t>::max();

inline Values multiple_op(std::string_view type, std::size_t results, const Values& inputs,
                          const Attributes& attributes = {}) {
  return inputs[0].network->add_node(type, inputs, attributes, results);
}
inline Value op(std::string_view type, const Values& inputs, const Attributes& attributes = {}) {
  return multiple_op(type, 1, inputs, attributes)[0];
}

inline Value operator+(const Value& a, const Value& b) { return op("Add", {a, b}); }
inline Value operator-(const Value& a, const Value& b) { return op("Sub", {a, b}); }
inline Value operator*(const Value& a, const Value& b) { return op("Mul", {a, b}); }
inline Value operator/(const Value& a, const Value& b) { return op("Div", {a, b}); }
inline Value operator+(const Value& a, double b) { return b == 0 ? a : a + a.number(b); }
inline Value operator*(const Value& a, double b) { return b == 1 ? a : a * a.number(b); }
inline Value operator/(const Value& a, double b) { return b == 1 ? a : a / a.number(b); }
inline Value operator-(const Value& a) { return op("Neg", {a}); }

inline Value equals(const Value& a, double b) { return op("Equal", {a, a.number(b)}); }
inline Value above(const Value& a, double b) { return op("Greater", {a, a.number(b)}); }
inline Value below(const Value& a, double b) { return op("Less", {a, a.number(b)}); }
inline Value where(const Value& test, const Value& a, const Value& b) { return op("Where", {test, a, b}); }
inline Value operator!(const Value& a) { return op("Not", {a}); }
inline Value operator&(const Value& a, const Value& b) { return op("And", {a, b}); }
inline Value operator|(const Value& a, const Value& b) { return op("Or", {a, b}); }
inline Value operator^(const Value& a, const Value& b) { return op("Xor", {a, b}); }
inline Value is_nan(const Value& x) { return op("IsNaN", {x}); }
inline Value is_finite(const Value& x) { return below(op("Abs", {x}), kInfinity); }

/// `which` is Max or Min. ONNX Runtime 1.24 orders an int64 from 2^31 to 2^32 wrongly in those, and in Clip and Sign.
inline Value extreme_of_two(std::string_view which, const Value& a, const Value& b) {
  return a.dtype == at::kLong ? where(op(which == "Max" ? "Greater" : "Less", {a, b}), a, b) : op(which, {a, b});
}

/// Between two scalars.
inline Value clip(const Value& x, const Value& low, const Value& high) {
  return x.dtype == at::kLong ? extreme_of_two("Min", extreme_of_two("Max", x, low), high) : op("Clip", {x, low, high});
}

/// log(1 + x), also where the sum rounds x away: the factor undoes that rounding.
inline Value log_one_plus(const Value& x) {
  const Value sum = x + 1;
  const Value log = op("Log", {sum});
  return where(equals(sum, 1), x, where(is_finite(x), log * (x / (sum + -1)), log));
}

/// The dtype to compute in: ONNX has no arithmetic on bool, and runtimes have little on short integers and bfloat16.
inline at::ScalarType widened(at::ScalarType dtype) {
  if (dtype == at::kBFloat16) return at::kFloat;
  return at::isIntegralType(dtype, /*includeBool=*/true) && at::elementSize(dtype) < 4 ? at::kInt : dtype;
}
inline Value widened(const Value& x) { return x.to(widened(x.dtype)); }

/// The sizes of the dimensions from `start` to before `end`.
inline Value shape_of(const Value& x, int64_t start = 0, int64_t end = kEnd) {
  Attributes attributes{{"start", start}};
  if (end != kEnd) attributes.emplace_back("end", end);
  return op("Shape", {x}, attributes);
}
inline Value concat(const Values& parts, int64_t axis = 0) {
  return parts.size() == 1 ? parts[0] : op("Concat", parts, {{"axis", axis}});
}
/// The shape of `x`, with `sizes` in place of the dimensions from `start` to before `end`.
inline Value shape_with(const Value& x, int64_t rank, int64_t start, int64_t end, const Value& sizes) {
  Values parts{sizes};
  if (start > 0) parts.insert(parts.begin(), shape_of(x, 0, start));
  if (end < rank) parts.push_back(shape_of(x, end));
  return concat(parts);
}

inline Value reshape(const Value& x, const Value& shape) { return op("Reshape", {x, shape}, {{"allowzero", 1}}); }
inline Value expand(const Value& x, const Value& shape) { return op("Expand", {widened(x), shape}).to(x.dtype); }
inline Value transpose(const Value& x, const Axes& order) { return op("Transpose", {x}, {{"perm", order}}); }
inline Value squeeze(const Value& x, const Axes& axes) { return axes.empty() ? x : op("Squeeze", {x, x.ints(axes)}); }
inline Value unsqueeze(const Value& x, const Axes& axes) {
  return axes.empty() ? x : op("Unsqueeze", {x, x.ints(axes)});
}
/// `start` and `end` are vectors of one.
inline Value slice(const Value& x, int64_t axis, const Value& start, const Value& end) {
  return op("Slice", {x, start, end, x.ints(axis)});
}
inline Value gather(const Value& x, int64_t axis, const Value& indices) {
  return op("Gather", {x, indices}, {{"axis", axis}});
}
/// No axes means all.
inline Value reduce(std::string_view type, const Value& x, const Axes& axes, bool keep) {
  return op(type, axes.empty() ? Values{x} : Values{x, x.ints(axes)}, {{"keepdims", keep}});
}
/// Whether any of the bools along the axes is true.
inline Value any_along(const Value& truths, const Axes& axes, bool keep) {
  return reduce("ReduceMax", widened(truths), axes, keep).to(at::kBool);
}
/// From 0 to before the scalar `end`.
inline Value range(const Value& end) { return op("Range", {end.number(0), end, end.number(1)}); }

/// From `start` to before `end`.
inline Axes axes_between(int64_t start, int64_t end) {
  Axes axes;
  for (int64_t axis = start; axis < end; ++axis) axes.push_back(axis);
  return axes;
}

}  // namespace tensordict::detail::onnx
