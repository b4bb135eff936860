// Resizing of [batch, channels, ...]. ONNX's Resize rounds sizes and places in its own way, so wherever that could
// show, the places are worked out as ATen does.

#include <tensordict/nn/onnx/site.h>

#include <ATen/ATen.h>

#include <algorithm>
#include <array>
#include <cmath>

namespace tensordict::detail::onnx {
namespace {

/// One spatial dimension. Its sizes are vectors of one.
struct Stretch {
  int64_t axis;
  Value from;
  Value to;
  double factor;  // 0 unless the call gives one
};

std::vector<Stretch> stretches_of(const Site& site) {
  const int64_t count = site.rank() - 2;
  constexpr std::array kScales{"scales_d", "scales_h", "scales_w"};
  std::vector<Stretch> stretches;
  for (int64_t i = 0; i < count; ++i) {
    const double factor = site.has("scale_factors") ? site.example("scale_factors").toDoubleVector()[i]
                                                    : site.real(count == 1 ? "scales" : kScales.at(3 - count + i), 0);
    const Value from = shape_of(site[0], i + 2, i + 3);
    const Value to = site.has("output_size") ? site.sizes({site.ints("output_size")[i]})
                                             : (from.to(at::kDouble) * factor).to(at::kLong);
    stretches.push_back({i + 2, from, to, site.flag("align_corners") ? 0 : factor});
  }
  return stretches;
}

/// How far apart the result's places lie in the input.
Value step_of(const Stretch& along, at::ScalarType dtype) {
  const Value from = along.from.to(dtype);
  return along.factor > 0 ? from.number(1 / along.factor) : from / along.to.to(dtype);
}

Value places_of(const Stretch& along, at::ScalarType dtype) { return range(squeeze(along.to, {0})).to(dtype); }

Value read_within(const Value& x, const Stretch& along, const Value& places) {
  const Value whole = places.to(at::kLong);
  return gather(x, along.axis, op("Min", {op("Max", {whole, whole.number(0)}), along.from + -1}));
}

Value resize_node(const Site& site, const std::vector<Stretch>& stretches, const char* mode, const char* places) {
  const Value x = site.promoted(0);
  Values sizes{shape_of(x, 0, 2)};
  for (const Stretch& along : stretches) sizes.push_back(along.to);
  return op("Resize", {x, {}, {}, concat(sizes)},
            {{"mode", mode}, {"nearest_mode", "floor"}, {"coordinate_transformation_mode", places}});
}

/// Such a factor rounds nothing.
bool doubles(const Stretch& along) {
  int exponent = 0;
  return along.factor >= 1 && std::frexp(along.factor, &exponent) == 0.5;
}

template <bool kFromCentres>
Value nearest(const Site& site) {
  const std::vector<Stretch> stretches = stretches_of(site);
  if (std::ranges::all_of(stretches, doubles)) return resize_node(site, stretches, "nearest", "asymmetric");
  Value x = site[0];
  for (const Stretch& along : stretches) {
    Value step = step_of(along, at::kFloat);
    if (!kFromCentres && stretches.size() == 2 && along.factor > 0) {
      // ATen's kernel for small images passes over the factor where a size stays or doubles.
      constexpr double kSmall = 128;
      const Value is_small = !above(stretches[0].to + stretches[1].to, kSmall);
      const Value ratio = along.from.to(at::kFloat) / along.to.to(at::kFloat);
      step = where(is_small & (equals(ratio, 1) | equals(ratio, 0.5)), ratio, step);
    }
    x = read_within(x, along, (places_of(along, at::kFloat) + (kFromCentres ? 0.5 : 0)) * step);
  }
  return x;
}

/// The weights of the places around one that lies `rest` past the second of four, by Keys' kernel.
Values cubic_weights(const Value& rest) {
  constexpr double kA = -0.75;
  const auto inner = [](const Value& t) { return (t * (kA + 2) + -(kA + 3)) * t * t + 1; };
  const auto outer = [](const Value& t) { return ((t * kA + -5 * kA) * t + 8 * kA) * t + -4 * kA; };
  const Value other = rest.number(1) - rest;
  return {outer(rest + 1), inner(rest), inner(other), outer(other + 1)};
}

template <bool kCubic>
Value blended(const Site& site) {
  const std::vector<Stretch> stretches = stretches_of(site);
  const bool corners = site.flag("align_corners");
  if (!kCubic && std::ranges::all_of(stretches, [](const Stretch& one) { return one.factor == 0 || doubles(one); })) {
    return resize_node(site, stretches, "linear", corners ? "align_corners" : "half_pixel");
  }
  const at::ScalarType dtype = site[0].dtype == at::kDouble ? at::kDouble : at::kFloat;
  Value x = site.as(0, dtype);
  for (const Stretch& along : stretches) {
    Value places = places_of(along, dtype);
    if (corners) {
      places = places * ((along.from + -1).to(dtype) / op("Max", {along.to + -1, along.to.number(1)}).to(dtype));
    } else {
      places = (places + 0.5) * step_of(along, dtype) + -0.5;
    }
    if (!kCubic) {
      // ATen copies a dimension whose size stays, whatever the factor.
      places = where(op("Equal", {along.from, along.to}), places_of(along, dtype), op("Max", {places, x.number(0)}));
    }
    const Value floor = op("Floor", {places});
    const Value rest = unsqueeze(places - floor, axes_between(1, site.rank() - along.axis));
    const Values weights = kCubic ? cubic_weights(rest) : Values{rest.number(1) - rest, rest};
    Value sum;
    for (int64_t i = 0; i < std::ssize(weights); ++i) {
      const Value term = read_within(x, along, floor + static_cast<double>(kCubic ? i - 1 : i)) * weights[i];
      sum = sum.defined() ? sum + term : term;
    }
    x = sum;
  }
  return x;
}

}  // namespace

void add_resizing(Table& table) {
  table.add({"upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d"}, nearest<false>);
  table.add({"_upsample_nearest_exact1d", "_upsample_nearest_exact2d", "_upsample_nearest_exact3d"}, nearest<true>);
  table.add({"upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"}, blended<false>);
  table.add({"upsample_bicubic2d"}, blended<true>);
}

}  // namespace tensordict::detail::onnx
