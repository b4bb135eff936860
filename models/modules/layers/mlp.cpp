#include <tensordict/core/support/message.h>
#include <tensordict/models/modules/layers/layers.h>

namespace tensordict {
namespace {

std::vector<int64_t> all_widths(const MlpOptions& options) {
  std::vector<int64_t> widths{options.in_features};
  widths.insert(widths.end(), options.hidden.begin(), options.hidden.end());
  widths.push_back(options.out_features);
  return widths;
}

}  // namespace

Mlp::Mlp(const Key& in_key, const Key& out_key, MlpOptions options)
    : TensorDictModule(Keys{in_key}, Keys{out_key}),
      options_(std::move(options)),
      activation_(detail::find_activation(options_.activation)) {
  check_fields("Mlp",
               detail::mlp_fields(options_) + Fields{Field("in_features", options_.in_features, "").at_least(1)});
  const std::vector<int64_t> widths = all_widths(options_);
  for (std::size_t i = 0; i + 1 < widths.size(); ++i) {
    // Activations take the odd places.
    layers_.push_back(register_module(std::to_string(2 * i), std::make_shared<Linear>(widths[i], widths[i + 1])));
  }
}

void Mlp::compute(TensorDict& td) {
  at::Tensor x = td.get(in_keys()[0]);
  for (const auto& layer : layers_) {
    x = layer->forward(x);
    if (options_.activate_last || layer != layers_.back()) x = activation_(x);
  }
  td.set(out_keys()[0], x);
}

ModulePtr Mlp::rebuild(Cloner& /*cloner*/) const {
  return std::make_shared<Mlp>(in_keys()[0], out_keys()[0], options_);
}

std::string Mlp::label() const { return "MLP(" + c10::Join(", ", all_widths(options_)) + ")"; }

Fields detail::hidden_fields(MlpOptions& o) {
  return {Field("hidden", o.hidden, "The widths of the hidden layers.").at_least(1), activation_field(o.activation),
          inferred_width()};
}

Fields detail::mlp_fields(MlpOptions& o) {
  return hidden_fields(o) +
         Fields{Field("out_features", o.out_features, "The output's width.").required().at_least(1),
                Field("activate_last", o.activate_last, "Whether the last layer has the activation too.")};
}

}  // namespace tensordict
