// New tensors, filled or drawn at random.

#include <tensordict/nn/onnx/site.h>

namespace tensordict::detail::onnx {
namespace {

/// The sizes that the call gives, or else those of its first argument.
Value new_shape(const Site& site) { return site.has("size") ? site.sizes("size") : shape_of(site[0]); }

Value filled(const Site& site, const Value& number) { return expand(number, new_shape(site)); }

Value arange(const Site& site) {
  // Counted in float64 as in ATen, so that rounding gives the same number of elements.
  const at::ScalarType dtype = site.result().is_floating_point() ? at::kDouble : at::kLong;
  const Value end = site.as("end", dtype);
  return op("Range", {site.has("start") ? site.as("start", dtype) : end.number(0), end,
                      site.has("step") ? site.as("step", dtype) : end.number(1)});
}

Value eye(const Site& site) {
  const Value rows = range(site.as("n", at::kLong));
  return op("Equal", {unsqueeze(rows, {1}), site.has("m") ? range(site.as("m", at::kLong)) : rows});
}

/// From 0 to below 1.
Value uniform_like(const Value& x) { return op("RandomUniformLike", {x}); }
Value uniform(const Site& site) { return uniform_like(filled(site, site.number(0))); }
Value exponential_like(const Value& x) { return -op("Log", {x.number(1) - uniform_like(x)}); }

Value normal(const Site& site) {
  const Value mean = site.promoted("mean");
  const Value spread = site.promoted("std");
  const Value frame = site.has("size") || site.has("self") ? filled(site, site.number(0)) : mean + spread;
  return mean + spread * op("RandomNormalLike", {frame});
}

Value bernoulli(const Site& site) {
  const Value draws = uniform_like(site.as(0, at::kFloat));
  return op("Less", {draws, site.has("p") ? site.as("p", at::kFloat) : site.as(0, at::kFloat)});
}

/// The first to finish of exponential waits at these rates.
Value multinomial(const Site& site) {
  if (site.flag("replacement") && site.integer("num_samples") > 1) site.refuse("for several draws with replacement");
  const Value weights = site.as(0, at::kFloat);
  const Value speeds = weights / (exponential_like(weights) + std::numeric_limits<float>::min());
  return multiple_op("TopK", 2, {speeds, site.sizes("num_samples")})[1];
}

Value dropout(const Site& site) {
  const double rate = site.real("p");
  if (!site.flag("train") || rate == 0) return site[0];
  const Value x = site.promoted(0);
  return where(below(uniform_like(x), rate), x.number(0), x / (1 - rate));
}

}  // namespace

void add_factories(Table& table) {
  table.add({"zeros", "zeros_like", "new_zeros", "zero"},
            [](const Site& site) { return filled(site, site.number(0)); });
  table.add({"ones", "ones_like", "new_ones"}, [](const Site& site) { return filled(site, site.number(1)); });
  table.add({"full", "full_like", "new_full"},
            [](const Site& site) { return filled(site, site.promoted("fill_value")); });
  table.add({"fill", "copy"}, [](const Site& site) {
    // The source may have more leading dimensions, of size 1.
    const int64_t extra = site.kind(1) == Argument::Kind::Tensor ? site.rank(1) - site.rank() : 0;
    return filled(site, squeeze(site.promoted(1), axes_between(0, extra)));
  });
  table.add({"scalar_tensor"}, [](const Site& site) { return site.promoted(0); });
  table.add({"arange"}, arange);
  table.add({"eye"}, eye);

  table.add({"rand", "rand_like"}, uniform);
  table.add({"uniform"},
            [](const Site& site) { return uniform(site) * (site.real("to") - site.real("from")) + site.real("from"); });
  table.add({"randn", "randn_like"},
            [](const Site& site) { return op("RandomNormalLike", {filled(site, site.number(0))}); });
  table.add({"normal", "normal_functional"}, normal);
  table.add({"exponential"}, [](const Site& site) { return exponential_like(site.promoted(0)) / site.real("lambd"); });
  table.add({"bernoulli"}, bernoulli);
  table.add({"multinomial"}, multinomial);
  table.add({"dropout", "native_dropout"}, dropout);
}

}  // namespace tensordict::detail::onnx
