// Convolutions and pools, of [batch, channels, ...].

#include <tensordict/nn/onnx/site.h>

#include <ATen/ATen.h>

#include <algorithm>

namespace tensordict::detail::onnx {
namespace {

/// One number for each of `count` spatial dimensions, though the call may give one for all.
Axes per_dimension(const Site& site, const char* name, int64_t count, int64_t fallback = 1) {
  const Axes given = site.integers(name);
  return std::ssize(given) == count ? given : Axes(count, given.empty() ? fallback : given[0]);
}

/// The starts and then the ends.
Axes on_both_sides(const Axes& padding) {
  Axes margins = padding;
  margins.insert(margins.end(), padding.begin(), padding.end());
  return margins;
}

/// A node whose first input needs the batch dimension that ATen lets it lack.
Value batched_op(const Site& site, const char* type, int64_t spatial, Values inputs, const Attributes& attributes) {
  const Axes missing = axes_between(0, spatial + 2 - site.rank());
  inputs[0] = unsqueeze(inputs[0], missing);
  return squeeze(op(type, inputs, attributes), missing);
}

Axes convolution_margins(const Site& site, int64_t spatial) {
  if (!site.example("padding").isString()) return on_both_sides(per_dimension(site, "padding", spatial));
  Axes margins(2 * spatial);
  if (site.text("padding") != "same") return margins;
  if (!site.is_constant("weight")) site.refuse("with \"same\" padding and a computed kernel");
  const Axes dilation = per_dimension(site, "dilation", spatial);
  for (int64_t i = 0; i < spatial; ++i) {
    const int64_t total = dilation[i] * (site.example("weight").toTensor().size(i + 2) - 1);
    margins[i] = total / 2;
    margins[i + spatial] = total - total / 2;
  }
  return margins;
}

Value convolve(const Site& site) {
  const int64_t spatial = site.rank("weight") - 2;
  const bool transposed = site.has("transposed") ? site.flag("transposed") : site.has("output_padding");
  Attributes attributes{{"strides", per_dimension(site, "stride", spatial)},
                        {"pads", convolution_margins(site, spatial)},
                        {"dilations", per_dimension(site, "dilation", spatial)},
                        {"group", site.integer("groups")}};
  if (transposed) attributes.emplace_back("output_padding", per_dimension(site, "output_padding", spatial));
  return batched_op(site, transposed ? "ConvTranspose" : "Conv", spatial,
                    {site.promoted(0), site.promoted("weight"), site.has("bias") ? site.promoted("bias") : Value()},
                    attributes);
}

template <int64_t kSpatial>
Value pool(const Site& site) {
  const bool averages = site.has("count_include_pad");
  const Axes kernel = per_dimension(site, "kernel_size", kSpatial);
  if (site.has("divisor_override")) site.refuse("with a divisor");
  const Axes strides = site.integers("stride").empty() ? kernel : per_dimension(site, "stride", kSpatial);
  const Axes dilations = per_dimension(site, "dilation", kSpatial);
  Axes margins = on_both_sides(per_dimension(site, "padding", kSpatial));
  Value x = site.promoted(0);
  // ONNX rounds up in another way at the edge, so the last windows get a margin, which does not count.
  const bool rounds_up = site.flag("ceil_mode");
  for (int64_t i = 0; rounds_up && i < kSpatial; ++i) {
    const int64_t more = std::min(strides[i] - 1, dilations[i] * (kernel[i] - 1) - margins[i]);
    if (site.flag("count_include_pad") && margins[i] > 0) {
      x = op("Pad", {x, x.ints({margins[i], margins[i]}), {}, x.ints(i - kSpatial)});
      margins[i] = margins[i + kSpatial] = 0;
    }
    margins[i + kSpatial] += more;
    if (margins[i + kSpatial] >= kernel[i]) site.refuse("with both ceil_mode and a dilation");
  }
  const Attributes window{{"kernel_shape", kernel},
                          {"strides", strides},
                          {"pads", margins},
                          averages ? Attribute("count_include_pad", site.flag("count_include_pad") && !rounds_up)
                                   : Attribute("dilations", dilations)};
  if (averages) return batched_op(site, "AveragePool", kSpatial, {x}, window);
  const auto greatest = [&](const Value& of) { return batched_op(site, "MaxPool", kSpatial, {of}, window); };
  if (!x.is_floating()) return greatest(x);
  // Runtimes pass over NaN, and start from the least finite number. This is 0 but at those.
  const Value marks = greatest(where(above(x, -kInfinity), x.number(0), where(is_nan(x), x.number(1), x.number(-1))));
  return where(equals(marks, 0), greatest(x), where(above(marks, 0), x.number(NAN), x.number(-kInfinity)));
}

/// Each dimension is averaged by a matrix, which says of each place whether it overlaps each of the result's.
Value pool_to_size(const Site& site) {
  const Axes sizes = site.integers("output_size");
  Value x = site.promoted(0);
  if (std::ranges::count(sizes, 1) == std::ssize(sizes)) {
    return reduce("ReduceMean", x, axes_between(-std::ssize(sizes), 0), true);
  }
  for (int64_t i = 0; i < std::ssize(sizes); ++i) {
    const int64_t axis = site.rank() - std::ssize(sizes) + i;
    const Value from = squeeze(shape_of(x, axis, axis + 1), {0}), to = from.number(sizes[i]);
    const Value place = unsqueeze(range(from), {1}) * to, cell = range(to) * from;
    const Value overlaps = (op("Less", {cell, place + to}) & op("Less", {place, cell + from})).to(x.dtype);
    Axes order = axes_between(0, site.rank());
    std::swap(order[axis], order.back());
    x = transpose(op("MatMul", {transpose(x, order), overlaps / reduce("ReduceSum", overlaps, {0}, true)}), order);
  }
  return x;
}

}  // namespace

void add_windows(Table& table) {
  table.add({"convolution", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"},
            convolve);
  table.add({"max_pool1d", "avg_pool1d"}, pool<1>);
  table.add({"max_pool2d", "max_pool2d_with_indices", "avg_pool2d"}, pool<2>);
  table.add({"max_pool3d", "max_pool3d_with_indices", "avg_pool3d"}, pool<3>);
  table.add({"adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "_adaptive_avg_pool2d",
             "_adaptive_avg_pool3d"},
            pool_to_size);
}

}  // namespace tensordict::detail::onnx
