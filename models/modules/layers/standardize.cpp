#include <tensordict/core/support/message.h>
#include <tensordict/models/config/pipeline/builder.h>
#include <tensordict/models/modules/layers/features.h>
#include <tensordict/models/standardize.h>
#include <tensordict/nn/sequential.h>

namespace tensordict {

Standardize::Standardize(const Key& in_key, const Key& out_key, StandardizeOptions options)
    : FittedModule(Keys{in_key}, Keys{out_key}), options_(std::move(options)) {
  if (options_.features < 0)
    detail::fail<ConfigError>("Standardize: features must be at least 0, got ", options_.features);
  const at::IntArrayRef shape(&options_.features, options_.features > 0 ? 1 : 0);
  mean_ = register_buffer("mean", at::zeros(shape, at::kDouble));
  variance_ = register_buffer("variance", at::ones(shape, at::kDouble));
  count_ = register_buffer("count", at::zeros(shape, at::kDouble));
}

bool Standardize::is_fitted() const { return count_.any().item<bool>(); }

Keys Standardize::observed_keys() const { return Keys{options_.restore.value_or(in_keys()[0])}; }

void Standardize::check_width(const Key& key, const at::Tensor& x) const {
  if (options_.features == 0 || (x.dim() > 0 && x.size(-1) == options_.features)) return;
  detail::fail<ShapeError>(detail::quote_key(key), " has shape ", x.sizes(), ", expected a last dimension of ",
                           options_.features);
}

// Joins the batch's moments with the earlier ones, after Chan, Golub and LeVeque.
void Standardize::observe(const TensorDict& batch) {
  const Key key = observed_keys()[0];
  check_width(key, batch.get(key));
  const at::Tensor all = batch.get(key).detach().to(mean_.device(), at::kDouble);
  const at::Tensor x = options_.features > 0 ? all.reshape({-1, options_.features}) : all.flatten();
  const at::Tensor gaps = x.isfinite().logical_not_();
  const at::Tensor count = x.size(0) - gaps.sum(0, false, at::kDouble);
  const at::Tensor mean = x.masked_fill(gaps, 0).sum(0) / count.clamp_min(1);
  const at::Tensor squares = (x - mean).masked_fill_(gaps, 0).square_().sum(0);
  const at::Tensor total = count_ + count;
  const at::Tensor shift = mean - mean_;
  const at::Tensor share = count / total.clamp_min(1);
  variance_.copy_(
      at::where(total > 0, (variance_ * count_ + squares + shift.square() * count_ * share) / total, variance_));
  mean_.add_(shift * share);
  count_.copy_(total);
}

std::pair<at::Tensor, at::Tensor> Standardize::mean_and_scale(at::ScalarType dtype) const {
  constexpr double kRounding = 1e-12;  // what a constant's spread may come to, beside its size
  const at::Tensor spread = variance_.sqrt();
  return {mean_.to(dtype), at::where(spread > kRounding * mean_.abs(), spread, 1).to(dtype)};
}

void Standardize::transform(TensorDict& td) {
  const at::Tensor given = td.get(in_keys()[0]);
  check_width(in_keys()[0], given);
  // Half precision cannot hold a value that is far from 0 beside its spread.
  const at::Tensor x = given.scalar_type() == at::kDouble ? given : given.to(at::kFloat);
  const auto [mean, scale] = mean_and_scale(x.scalar_type());
  if (options_.restore) {
    td.set(out_keys()[0], x * scale + mean);
    return;
  }
  // Beside a value so many spreads away, all that was observed is a constant, and the spread only its noise.
  constexpr double kFar = 1000;
  const at::Tensor shifted = x - mean;
  td.set(out_keys()[0], shifted / at::where(shifted.abs() > scale * kFar, scale.clamp_min(1), scale));
}

ModulePtr Standardize::rebuild(Cloner& /*cloner*/) const {
  return std::make_shared<Standardize>(in_keys()[0], out_keys()[0], options_);
}

namespace {

Fields standardize_fields(StandardizeOptions& o) {
  return {Field(
      "restore", o.restore,
      "A key of the data. The module then works the other way, and gives its input that entry's mean and spread.")};
}

/// One feature needs no dimension, so that a restored [6] may stand for a target of [6, 1].
int64_t standardized_width(const Spec& spec) {
  return spec.shape.empty() || spec.shape.back() == 1 ? 0 : spec.shape.back();
}

/// One for each tensor of a nested entry that holds amounts.
ModulePtr standardize_each(const ModuleConfig& config, const detail::UnaryKeys& keys) {
  if (keys.out != keys.in)
    config.fail("out_keys", "a nested entry is standardized in its place, so leave out_keys out");
  std::vector<SequentialTensorDict::Step> steps;
  for (const auto& [key, spec] : detail::leaves_at(config, keys.in)) {
    if (!detail::is_amount(config, spec)) continue;
    steps.emplace_back(
        std::make_shared<Standardize>(key, key, StandardizeOptions{.features = standardized_width(spec)}));
  }
  return std::make_shared<SequentialTensorDict>(std::move(steps));
}

ModulePtr build_standardize(const ModuleConfig& config) {
  const detail::UnaryKeys keys = detail::unary_keys(config);
  StandardizeOptions options = read_fields(config, standardize_fields);
  if (!options.restore && detail::is_nested(config, keys.in[0])) return standardize_each(config, keys);
  const Spec* measured = &config.input(0);
  if (!options.restore && measured->classes > 0 && detail::has_python_spaces(config)) {
    return detail::make_unary(keys, "identity", [](const at::Tensor& classes) { return classes; });
  }
  if (options.restore) {
    detail::Builder::of(config).require(*options.restore, config.child("restore"));
    measured = config.find_input(*options.restore);
    if (measured == nullptr) config.fail("restore", detail::quote_key(*options.restore) + " is not a tensor");
  }
  options.features = standardized_width(*measured);
  return std::make_shared<Standardize>(keys.in[0], keys.out[0], options);
}

}  // namespace

void detail::register_standardize(Registry& registry) {
  registry.add_module(
      "standardize", build_standardize,
      {"Subtracts the mean and divides by the standard deviation, for each place of the last dimension. Both are "
       "measured once, before the first step, on the training rows as they reach the module, and are saved with the "
       "weights: resuming, `train.init` and `eval` do not measure them again. An [agent](agents.md) goes on measuring "
       "while it acts.\n\nNaN is left out of them, a constant feature is only shifted, and integers become float32. A "
       "value over 1,000 deviations from the mean is never magnified, so a sensor that rests within its noise and then "
       "moves counts as one that was constant. Of a nested entry, it takes all but bools, uint8 and int64; and int64 "
       "too, if an environment gives it no `classes`. It leaves "
       "Gymnasium's discrete observations alone. In C++ it is "
       "`Standardize`.",
       standardize_fields,
       R"(inputs: {obs: {shape: [4]}, price: {shape: [1]}}
model:
  type: sequential
  modules:
    - {type: standardize, in_keys: [obs]}
    - {type: linear, in_keys: [obs], out_keys: [guess], out_features: 1}
    - {type: standardize, in_keys: [guess], restore: price})"});
}

}  // namespace tensordict
