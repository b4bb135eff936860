// Products and norms.

#include <tensordict/nn/onnx/site.h>

namespace tensordict::detail::onnx {
namespace {

Value linear(const Site& site) {
  const Value x = site.promoted(0);
  const Value bias = site.has("bias") ? site.promoted("bias") : Value();
  Value weight;
  if (site.rank("weight") == 1) {
    weight = site["weight"];
  } else if (site.rank() == 2 && x.is_floating()) {
    return op("Gemm", {x, site.promoted("weight"), bias}, {{"transB", 1}});
  } else {
    weight = site.is_constant("weight") ? site.constant(site.example("weight").toTensor().t())
                                        : transpose(site["weight"], {1, 0});
  }
  const Value product = op("MatMul", {x, weight.to(x.dtype)});
  return bias.defined() ? product + bias : product;
}

Value add_product(const Site& site) {
  const Value product = op("MatMul", {site.promoted(1), site.promoted(2)}) * site.real("alpha");
  return site.real("beta") == 0 ? product : product + site.promoted(0) * site.real("beta");
}

Value einsum(const Site& site) {
  std::string equation = site.text("equation");
  std::erase(equation, ' ');
  Values operands = site.list("tensors");
  for (Value& operand : operands) operand = widened(operand);
  return op("Einsum", operands, {{"equation", equation}});
}

/// A norm's weight and bias, which ONNX requires.
Values affine_of(const Site& site, const Value& shape) {
  return {site.has("weight") ? site.promoted("weight") : expand(site.number(1), shape),
          site.has("bias") ? site.promoted("bias") : expand(site.number(0), shape)};
}

Value layer_norm(const Site& site) {
  const Value weight = affine_of(site, site.sizes("normalized_shape"))[0];
  const int64_t axis = -std::ssize(site.ints("normalized_shape"));
  // Runtimes take the variance as a difference of squares, which leaves nothing of it far from 0.
  const Value x = site.promoted(0);
  const Value centred = x - reduce("ReduceMean", x, axes_between(axis, 0), true);
  return op("LayerNormalization", {centred, weight, site.has("bias") ? site.promoted("bias") : Value()},
            {{"axis", axis}, {"epsilon", site.real("eps")}});
}

Value rms_norm(const Site& site) {
  // As in ATen, squares are not taken in half precision.
  const bool is_double = site[0].dtype == at::kDouble;
  const Value x = site.as(0, is_double ? at::kDouble : at::kFloat);
  const double eps =
      site.real("eps", is_double ? std::numeric_limits<double>::epsilon() : std::numeric_limits<float>::epsilon());
  const Axes axes = axes_between(-std::ssize(site.ints("normalized_shape")), 0);
  const Value y = x / op("Sqrt", {reduce("ReduceMean", op("Pow", {x, x.number(2)}), axes, true) + eps});
  return site.has("weight") ? y * site.as("weight", x.dtype) : y;
}

Value batch_norm(const Site& site) {
  if (site.flag("training")) site.refuse("without running statistics");
  const Value mean = site.promoted("running_mean");
  const Values affine = affine_of(site, shape_of(mean));
  return op("BatchNormalization", {site.promoted(0), affine[0], affine[1], mean, site.promoted("running_var")},
            {{"epsilon", site.real("eps")}});
}

Value instance_norm(const Site& site) {
  if (!site.flag("use_input_stats")) return batch_norm(site);
  const Values affine = affine_of(site, shape_of(site[0], 1, 2));
  return op("InstanceNormalization", {site.promoted(0), affine[0], affine[1]}, {{"epsilon", site.real("eps")}});
}

Value group_norm(const Site& site) {
  const Value x = site.promoted(0);
  const Value count = site.sizes(site.has("group") ? "group" : "num_groups");
  const Value groups = reshape(x, concat({shape_of(x, 0, 1), count, x.ints(-1)}));
  const Value normal = op("InstanceNormalization", {groups, expand(x.number(1), count), expand(x.number(0), count)},
                          {{"epsilon", site.real("eps")}});
  const Values affine = affine_of(site, shape_of(x, 1, 2));
  const Axes spatial = axes_between(1, site.rank() - 1);
  return reshape(normal, shape_of(x)) * unsqueeze(affine[0], spatial) + unsqueeze(affine[1], spatial);
}

}  // namespace

void add_layers(Table& table) {
  table.add({"linear"}, linear);
  table.add({"matmul", "mm", "bmm", "mv", "dot"},
            [](const Site& site) { return op("MatMul", {site.promoted(0), site.promoted(1)}); });
  table.add({"addmm", "baddbmm"}, add_product);
  table.add({"outer"}, [](const Site& site) { return unsqueeze(site.promoted(0), {1}) * site.promoted(1); });
  table.add({"einsum"}, einsum);
  table.add({"layer_norm", "native_layer_norm"}, layer_norm);
  table.add({"rms_norm"}, rms_norm);
  table.add({"batch_norm"}, batch_norm);
  table.add({"instance_norm"}, instance_norm);
  table.add({"group_norm", "native_group_norm"}, group_norm);
}

}  // namespace tensordict::detail::onnx
