#include <tensordict/core/support/message.h>
#include <tensordict/models/modules/layers/layers.h>

#include <algorithm>
#include <array>

namespace tensordict::detail {
namespace {

struct NamedActivation {
  const char* name;
  at::Tensor (*function)(const at::Tensor&);
};

constexpr auto kActivations = std::to_array<NamedActivation>({
    {"relu", [](const at::Tensor& x) { return x.relu(); }},
    {"leaky_relu", [](const at::Tensor& x) { return at::leaky_relu(x); }},
    {"elu", [](const at::Tensor& x) { return at::elu(x); }},
    {"gelu", [](const at::Tensor& x) { return at::gelu(x); }},
    {"silu", [](const at::Tensor& x) { return at::silu(x); }},
    {"tanh", [](const at::Tensor& x) { return x.tanh(); }},
    {"sigmoid", [](const at::Tensor& x) { return x.sigmoid(); }},
    {"softplus", [](const at::Tensor& x) { return at::softplus(x); }},
    {"identity", [](const at::Tensor& x) { return x; }},
});

/// These act on the last dimension, which must not be the batch's.
constexpr auto kNormalizers = std::to_array<NamedActivation>({
    {"softmax", [](const at::Tensor& x) { return x.softmax(-1); }},
    {"log_softmax", [](const at::Tensor& x) { return x.log_softmax(-1); }},
});

std::vector<std::string> activation_names() {
  std::vector<std::string> names;
  names.reserve(kActivations.size());
  for (const NamedActivation& activation : kActivations) names.emplace_back(activation.name);
  return names;
}

struct ClampOptions {
  double low = -1;
  double high = 1;
};

Fields clamp_fields(ClampOptions& o) { return {Field("low", o.low, ""), Field("high", o.high, "")}; }

ModulePtr build_clamp(const ModuleConfig& config) {
  const ClampOptions o = read_fields(config, clamp_fields);
  if (o.low > o.high) config.fail("low", "low must not be above high");
  return make_unary(unary_keys(config), "clamp", [o](const at::Tensor& x) { return x.clamp(o.low, o.high); });
}

}  // namespace

Field activation_field(std::string& activation) {
  static const std::string kNames = c10::Join(" ", activation_names());
  return Field("activation", activation, "").choices(kNames.c_str());
}

auto find_activation(const std::string& name) -> at::Tensor (*)(const at::Tensor&) {
  for (const NamedActivation& activation : kActivations) {
    if (name == activation.name) return activation.function;
  }
  fail<ConfigError>("unknown activation ", quote(name), suggest(name, activation_names()));
}

void register_activations(Registry& registry) {
  const TypeInfo info{
      "PyTorch's functions with their default settings. The last two act on the last dimension, and the others on each "
      "element.",
      {},
      "inputs: {hidden: {shape: [8]}}\nmodel: {type: gelu, in_keys: [hidden]}"};
  for (const NamedActivation& activation : kActivations) {
    const auto build = [activation](const ModuleConfig& config) {
      return make_unary(unary_keys(config), activation.name, activation.function);
    };
    registry.add_module(activation.name, build, info);
  }
  for (const NamedActivation& normalizer : kNormalizers) {
    const auto build = [normalizer](const ModuleConfig& config) {
      const UnaryKeys keys = unary_keys(config);
      if (config.input_shape(0).empty()) config.fail("in_keys", "the input has no feature dimension to normalise");
      return make_unary(keys, normalizer.name, normalizer.function);
    };
    registry.add_module(normalizer.name, build, info);
  }
  registry.add_module("clamp", build_clamp,
                      {"Cuts each element off at the bounds.", clamp_fields,
                       "inputs: {action: {shape: [2]}}\nmodel: {type: clamp, in_keys: [action], low: -2, high: 2}"});
}

}  // namespace tensordict::detail
