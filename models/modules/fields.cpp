#include <tensordict/core/support/dtype.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/config/node.h>
#include <tensordict/models/modules/fields.h>

#include <algorithm>
#include <numbers>

namespace tensordict::detail {

Keys expect_keys(const Config& config, const std::string& field, Keys keys, std::initializer_list<std::size_t> counts,
                 const std::string& form) {
  if (std::ranges::count(counts, keys.size()) == 0) {
    config.fail(field, c10::str(field, " must have the form ", form, ", but has ", keys.size(),
                                keys.size() == 1 ? " key" : " keys"));
  }
  return keys;
}

UnaryKeys unary_keys(const ModuleConfig& config) {
  const Keys in = expect_keys(config, "in_keys", config.in_keys(), {1}, "[input]");
  return {in, expect_keys(config, "out_keys", config.out_keys(in), {1}, "[output]")};
}

void expect_floating(const ModuleConfig& config, std::size_t position) {
  const at::ScalarType dtype = config.input(position).dtype;
  if (!at::isFloatingType(dtype)) {
    config.fail("in_keys", c10::str(quote_key(config.in_keys()[position]), " is ", dtype_name(dtype),
                                    ", but must be floating-point; pass it through an embedding or a cast"));
  }
}

Field init_field(std::string& init) {
  return Field(
             "init", init,
             "As PyTorch's layers, or as is usual for PPO: zero biases, and gains of √2 before an activation, 0.01 for "
             "an actor's output, and otherwise 1.")
      .choices("uniform orthogonal");
}

void initialize_layers(const torch::nn::Module& layers, const std::string& init, double last_gain) {
  if (init == "uniform") return;
  const at::NoGradGuard no_grad;
  std::vector<at::Tensor> weights;
  for (const at::Tensor& parameter : layers.parameters()) {
    parameter.dim() > 1 ? weights.push_back(parameter.flatten(1)) : void(parameter.zero_());
  }
  for (const at::Tensor& weight : weights) {
    const at::Tensor tall = weight.size(0) < weight.size(1) ? weight.t() : weight;
    const auto [q, r] = at::linalg_qr(at::randn(tall.sizes()));
    // Those signs make every orthogonal matrix equally likely (Mezzadri, 2007).
    tall.copy_(q * r.diagonal().sign() * (&weight == &weights.back() ? last_gain : std::numbers::sqrt2));
  }
}

int64_t float_width(const ModuleConfig& config, const std::string& field) {
  expect_floating(config, 0);
  return config.input_width(0, field);
}

Field inferred_width(const char* field) {
  return Field(field, "The input's width; checked if given.").otherwise("inferred");
}

std::vector<double> get_numbers(const Config& config, const std::string& field, const std::vector<double>& fallback) {
  if (!config.has(field)) return fallback;
  const bool is_list = ConfigAccess::node(config.child(field)).sort == ConfigNode::Sort::List;
  return is_list ? config.get<std::vector<double>>(field) : std::vector{config.get<double>(field)};
}

}  // namespace tensordict::detail
