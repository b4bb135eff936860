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

/// The first is the default of an `activation` field.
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

}  // namespace

std::string get_activation(const Config& config) { return config.get_choice("activation", activation_names()); }

auto find_activation(const std::string& name) -> at::Tensor (*)(const at::Tensor&) {
  for (const NamedActivation& activation : kActivations) {
    if (name == activation.name) return activation.function;
  }
  fail<ConfigError>("unknown activation ", quote(name), suggest(name, activation_names()));
}

void register_activations(Registry& registry) {
  for (const NamedActivation& activation : kActivations) {
    registry.add_module(activation.name, [activation](const ModuleConfig& config) {
      return make_unary(unary_keys(config), activation.name, activation.function);
    });
  }
  registry.add_module("clamp", [](const ModuleConfig& config) {
    const auto low = config.get<double>("low", -1);
    const auto high = config.get<double>("high", 1);
    if (low > high) config.fail("low", "low must not be above high");
    return make_unary(unary_keys(config), "clamp", [low, high](const at::Tensor& x) { return x.clamp(low, high); });
  });
  for (const NamedActivation& normalizer : kNormalizers) {
    registry.add_module(normalizer.name, [normalizer](const ModuleConfig& config) {
      const UnaryKeys keys = unary_keys(config);
      if (config.input_shape(0).empty()) config.fail("in_keys", "the input has no feature dimension to normalise");
      return make_unary(keys, normalizer.name, normalizer.function);
    });
  }
}

}  // namespace tensordict::detail
