#include <tensordict/nn/onnx/site.h>

#include <cmath>
#include <numbers>

namespace tensordict::detail::onnx {
namespace {

/// Opset 18 has no Gelu. These are the forms that runtimes recognise and fuse.
Value gelu(const Site& site) {
  const Value x = site.promoted(0);
  if (site.text("approximate") != "tanh") return x * (op("Erf", {x / std::numbers::sqrt2}) + 1) * 0.5;
  const Value inner = (x + op("Pow", {x, x.number(3)}) * 0.044715) * std::sqrt(2 / std::numbers::pi);
  return x * 0.5 * (op("Tanh", {inner}) + 1);
}

Value softplus(const Site& site) {
  constexpr double kLinearFrom = 20;  // in float32, the curve is the line from there on
  const Value x = site.promoted(0);
  const double beta = site.real("beta");
  const double threshold = site.real("threshold");
  const Value curve = op("Softplus", {x * beta}) / beta;
  return threshold >= kLinearFrom ? curve : where(above(x * beta, threshold), x, curve);
}

Value elu(const Site& site, const char* type) {
  if (site.real("input_scale", 1) != 1) site.refuse("with a scale of its input");
  return op(type, {site.promoted(0)}, {{"alpha", site.real("alpha")}}) * site.real("scale", 1);
}

Value gated(const Site& site) {
  const Values halves = multiple_op("Split", 2, {site.promoted(0)}, {{"axis", site.axis("dim")}, {"num_outputs", 2}});
  return halves[0] * op("Sigmoid", {halves[1]});
}

}  // namespace

void add_activations(Table& table) {
  table.add_each({{"tanh", "Tanh"}, {"sigmoid", "Sigmoid"}, {"selu", "Selu"}, {"hardswish", "HardSwish"}},
                 [](const Site& site, const char* type) { return op(type, {site.promoted(0)}); });
  table.add({"relu"}, [](const Site& site) {
    const Value x = site.promoted(0);
    return x.is_floating() ? op("Relu", {x}) : extreme_of_two("Max", x, x.number(0));
  });
  table.add({"relu6"}, [](const Site& site) { return clip(site.promoted(0), site.number(0), site.number(6)); });
  table.add({"hardtanh"}, [](const Site& site) {
    return clip(site.promoted(0), site.promoted("min_val"), site.promoted("max_val"));
  });
  table.add({"hardsigmoid"},
            [](const Site& site) { return op("HardSigmoid", {site.promoted(0)}, {{"alpha", 1.0 / 6}}); });
  table.add({"leaky_relu"}, [](const Site& site) {
    return op("LeakyRelu", {site.promoted(0)}, {{"alpha", site.real("negative_slope")}});
  });
  table.add({"prelu"}, [](const Site& site) {
    // One slope, or one for each channel.
    const Axes spatial = axes_between(1, site.rank("weight") == 1 ? site.rank() - 1 : 0);
    // ONNX Runtime's PRelu makes NaN of infinities.
    const Value x = site.promoted(0);
    return where(above(x, 0), x, x * unsqueeze(site.promoted("weight"), spatial));
  });
  table.add({"threshold"}, [](const Site& site) {
    const Value x = site.promoted(0);
    return where(op("LessOrEqual", {x, site.promoted("threshold")}), site.promoted("value"), x);
  });
  table.add_each({{"elu", "Elu"}, {"celu", "Celu"}}, elu);
  table.add({"gelu"}, gelu);
  table.add({"softplus"}, softplus);
  table.add({"glu"}, gated);
  table.add({"silu"}, [](const Site& site) { return site.promoted(0) * op("Sigmoid", {site.promoted(0)}); });
  table.add({"mish"},
            [](const Site& site) { return site.promoted(0) * op("Tanh", {op("Softplus", {site.promoted(0)})}); });
  table.add({"log_sigmoid"}, [](const Site& site) { return -op("Softplus", {-site.promoted(0)}); });
  table.add_each(
      {{"softmax", "Softmax"}, {"_softmax", "Softmax"}, {"log_softmax", "LogSoftmax"}, {"_log_softmax", "LogSoftmax"}},
      [](const Site& site, const char* type) { return op(type, {site.promoted(0)}, {{"axis", site.axis("dim")}}); });
}

}  // namespace tensordict::detail::onnx
