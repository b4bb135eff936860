// Types that bring an entry into the shape, the order and the range that the next layer takes.

#include <tensordict/core/support/message.h>
#include <tensordict/models/modules/layers/layers.h>

#include <c10/util/accumulate.h>
#include <c10/util/safe_numerics.h>

#include <algorithm>
#include <cmath>
#include <numeric>

namespace tensordict::detail {
namespace {

using Sizes = std::vector<int64_t>;

/// `shape` with its -1 worked out, if it holds `count` elements.
std::optional<Sizes> fitted_shape(Sizes shape, int64_t count) {
  const auto open = std::ranges::find(shape, -1);
  if (open != shape.end()) *open = 1;
  std::uint64_t known = 0;
  if (c10::safe_multiplies_u64(shape, &known) || count % known != 0) return std::nullopt;
  if (open != shape.end()) *open = static_cast<int64_t>(count / known);
  return open != shape.end() || std::cmp_equal(known, count) ? std::optional(shape) : std::nullopt;
}

Fields reshape_fields(Sizes& shape) {
  return {Field("shape", shape, "Without the batch. One size may be -1, for what remains.").required().at_least(-1)};
}

ModulePtr build_reshape(const ModuleConfig& config) {
  const UnaryKeys keys = unary_keys(config);
  const Sizes shape = read_fields(config, reshape_fields);
  if (std::ranges::count(shape, -1) > 1 || std::ranges::count(shape, 0) > 0) {
    config.fail("shape",
                c10::str("shape must have positive sizes and at most one -1, but is ", at::IntArrayRef(shape)));
  }
  const auto misfit = [shape](at::IntArrayRef given) {
    return c10::str("the input of shape ", given, " has ", c10::multiply_integers(given),
                    " elements, which do not fill ", at::IntArrayRef(shape));
  };
  const Sizes& input = config.input_shape(0);
  if (!fitted_shape(shape, c10::multiply_integers(input))) config.fail("shape", misfit(input));
  return make_unary(keys, "reshape", [shape, misfit, rank = std::ssize(input)](const at::Tensor& x) {
    const int64_t leading = batch_rank(x, rank);
    std::optional<Sizes> sizes = fitted_shape(shape, c10::multiply_integers(x.sizes().slice(leading)));
    if (!sizes) fail<ShapeError>(misfit(x.sizes().slice(leading)));
    sizes->insert(sizes->begin(), x.sizes().begin(), x.sizes().begin() + leading);
    return x.reshape(*sizes);
  });
}

Fields permute_fields(Sizes& dims) {
  return {Field("dims", dims, "The input's dimensions in their new order, counted without the batch.").required()};
}

ModulePtr build_permute(const ModuleConfig& config) {
  const UnaryKeys keys = unary_keys(config);
  const Sizes given = read_fields(config, permute_fields);
  const int64_t rank = std::ssize(config.input_shape(0));
  Sizes dims = given, all(rank);
  for (int64_t& dim : dims) dim += dim < 0 ? rank : 0;
  std::iota(all.begin(), all.end(), 0);
  if (!std::ranges::is_permutation(dims, all)) {
    config.fail("dims", c10::str("dims must be an order of ", at::IntArrayRef(all), ", since the input has shape ",
                                 at::IntArrayRef(config.input_shape(0)), ", but is ", at::IntArrayRef(given)));
  }
  return make_unary(keys, "permute", [dims](const at::Tensor& x) {
    const int64_t leading = batch_rank(x, std::ssize(dims));
    Sizes order(leading);
    std::iota(order.begin(), order.end(), 0);
    for (const int64_t dim : dims) order.push_back(leading + dim);
    return x.permute(order);
  });
}

/// One number, or one for each channel in a shape that broadcasts against the input.
at::Tensor per_channel(const ModuleConfig& config, const char* field, double fallback) {
  const std::vector<double> numbers = get_numbers(config, field, {fallback});
  if (!std::ranges::all_of(numbers, [](double number) { return std::isfinite(static_cast<float>(number)); })) {
    config.fail(field, c10::str(field, " must be finite"));
  }
  const at::Tensor values = at::tensor(numbers, at::kDouble);
  if (numbers.size() == 1) return values[0];
  Sizes shape = config.input_shape(0);
  if (shape.empty() || shape[0] != std::ssize(numbers)) {
    config.fail(field, c10::str(field, " has ", numbers.size(),
                                " numbers, but needs one, or one for each channel of the input of shape ",
                                at::IntArrayRef(shape)));
  }
  std::fill(shape.begin() + 1, shape.end(), 1);
  return values.view(shape);
}

ModulePtr build_scale(const ModuleConfig& config) {
  const UnaryKeys keys = unary_keys(config);
  if (!config.has("factor") && !config.has("offset")) config.fail("scale needs a factor, an offset or both");
  const at::Tensor factor = per_channel(config, "factor", 1);
  const at::Tensor offset = config.has("offset") ? per_channel(config, "offset", 0) : at::Tensor();
  return make_unary(keys, "scale", [factor, offset](const at::Tensor& given) {
    const at::Tensor x = given.is_floating_point() ? given : given.to(at::kFloat);
    const at::Tensor scaled = x * factor.to(x.device(), x.scalar_type());
    return offset.defined() ? scaled + offset.to(x.device(), x.scalar_type()) : scaled;
  });
}

}  // namespace

void register_shaping(Registry& registry) {
  registry.add_module("reshape", build_reshape,
                      {"Gives an entry another shape, such as a game's board as planes.", reshape_fields,
                       "inputs: {board: {shape: [84]}}\nmodel: {type: reshape, in_keys: [board], shape: [-1, 6, 7]}"});
  registry.add_module(
      "permute", build_permute,
      {"Reorders an entry's dimensions, such as to put a picture's channels first.", permute_fields,
       "inputs: {pixels: {shape: [32, 32, 3]}}\nmodel: {type: permute, in_keys: [pixels], dims: [2, 0, 1]}"});
  registry.add_module("scale", build_scale,
                      {"`x * factor + offset`, with at least one of them given and nothing to learn. Integers and "
                       "bools become float32.",
                       {Field("factor", "One number, or one for each channel of `[channels, ...]`.").otherwise("1"),
                        Field("offset", "Likewise.").otherwise("0")},
                       "inputs: {pixels: {shape: [3, 32, 32], dtype: uint8}}\nmodel: {type: scale, in_keys: [pixels], "
                       "factor: 0.0078125, offset: -1}"});
}

}  // namespace tensordict::detail
