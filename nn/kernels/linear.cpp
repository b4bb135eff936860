#include <tensordict/core/support/message.h>
#include <tensordict/nn/kernels/blocked.h>
#include <tensordict/nn/kernels/linear.h>
#include <tensordict/nn/kernels/mark.h>
#include <tensordict/nn/kernels/operands.h>
#include <tensordict/nn/kernels/pointwise.h>
#include <tensordict/nn/kernels/product.h>

#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/custom_function.h>

namespace tensordict::detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using Bias = std::optional<at::Tensor>;

// Below this many multiply-adds the call costs more than it saves.
constexpr int64_t kMinWork = int64_t{1} << 20;

Bias contiguous_bias(const at::Tensor& bias) { return bias.defined() ? Bias(bias.contiguous()) : std::nullopt; }
at::Tensor as_rows(const at::Tensor& tensor) { return tensor.reshape({-1, tensor.size(-1)}); }
at::Tensor bias_grad(const at::Tensor& grad) { return as_rows(grad).sum(0, false, at::kFloat); }

// A backward pass that autograd records, for a higher derivative, runs in float32 on the products' plain path.
at::ScalarType backward_dtype(AutogradContext* context) {
  return at::GradMode::is_enabled() ? at::kFloat : context->saved_data["product"].toScalarType();
}

// What was saved, of which the first `factors` are the function's first inputs, rounded. Rounding cut them off from the
// graph, so a recorded pass joins them to it again. Saving the inputs too would cost memory in every other pass.
variable_list saved_factors(AutogradContext* context, std::size_t factors) {
  variable_list saved = context->get_saved_variables();
  if (!at::GradMode::is_enabled()) return saved;
  for (std::size_t i = 0; i < factors; ++i) {
    if (!saved[i].defined() || saved[i].scalar_type() == at::kFloat) continue;
    saved[i] = saved[i].to(at::kFloat);
    const torch::autograd::Edge edge = torch::autograd::get_current_node()->next_edge(i);
    if (edge.is_valid() && !saved[i].requires_grad()) torch::autograd::impl::set_gradient_edge(saved[i], edge);
  }
  return saved;
}

// A layer of the wrong width is left to `matrix_product`, which says so.
bool fits_blocks(const at::Tensor& x, const LayerWeights& layer) {
  return x.size(-1) == layer.weight.size(1) && blocks_suit(x, layer);
}

struct LinearFunction : torch::autograd::Function<LinearFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input, const at::Tensor& weight,
                            const Bias& bias, at::ScalarType product) {
    const at::Tensor x = rounded(input, product);
    const at::Tensor w = rounded(weight, product);
    // As in at::linear, a factor that no gradient needs is free to change in place.
    context->save_for_backward({weight.requires_grad() ? x : at::Tensor(), input.requires_grad() ? w : at::Tensor()});
    context->saved_data["bias"] = bias.has_value();
    context->saved_data["product"] = product;
    const LayerWeights layer{w, bias.value_or(at::Tensor())};
    return fits_blocks(x, layer) ? blocked_linear(x, layer) : matrix_product({x}, {w, true}, layer.bias);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = saved_factors(context, 2);
    const auto& [x, w] = std::tie(saved[0], saved[1]);
    const at::Tensor g = rounded(grads[0].contiguous(), backward_dtype(context));

    variable_list result(4);
    if (context->needs_input_grad(0) && context->needs_input_grad(1) && blocks_suit(g, {w}) && blocks_suit(x, {w})) {
      const LayerGradients found = blocked_linear_backward(g, x, w);
      result[0] = found.input;
      result[1] = found.weight;
    } else {
      if (context->needs_input_grad(0)) result[0] = matrix_product({g}, {w});
      if (context->needs_input_grad(1)) result[1] = matrix_product({g, true}, {x});
    }
    if (context->saved_data["bias"].toBool() && context->needs_input_grad(2)) result[2] = bias_grad(grads[0]);
    return result;
  }
};

struct FeedForwardFunction : torch::autograd::Function<FeedForwardFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input, const at::Tensor& up_weight,
                            const at::Tensor& down_weight, const Bias& up_bias, const Bias& down_bias,
                            at::ScalarType product, FusedActivation activation) {
    const at::Tensor x = rounded(input, product);
    const at::Tensor up = rounded(up_weight, product);
    const at::Tensor down = rounded(down_weight, product);
    const at::Tensor bias = up_bias.value_or(at::Tensor());
    const LayerWeights second{down, down_bias.value_or(at::Tensor())};
    context->saved_data["down_bias"] = down_bias.has_value();
    context->saved_data["product"] = product;
    context->saved_data["activation"] = static_cast<int64_t>(activation);
    if (fits_blocks(x, {up, bias}) && down.size(1) == up.size(0) && blocks_suit(x, second)) {
      const FeedForwardPass pass = blocked_feed_forward(x, {up, bias}, second, activation);
      context->save_for_backward({x, up, down, bias, {}, pass.active, pass.slope});
      return pass.output;
    }
    const at::Tensor hidden = matrix_product({x}, {up, true}, bias);
    const at::Tensor active = rounded_activation(activation, hidden, product);
    context->save_for_backward({x, up, down, bias, hidden, active, {}});
    return matrix_product({active}, {down, true}, second.bias);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    variable_list saved = saved_factors(context, 3);
    auto [x, up, down, up_bias, hidden, active] = std::tie(saved[0], saved[1], saved[2], saved[3], saved[4], saved[5]);
    const at::ScalarType product = backward_dtype(context);
    const auto activation = static_cast<FusedActivation>(context->saved_data["activation"].toInt());
    const at::Tensor g = rounded(grads[0].contiguous(), product);
    const auto if_needed = [&](std::size_t input, const at::Tensor& factor) {
      return context->needs_input_grad(input) ? factor : at::Tensor();
    };

    variable_list result(7);
    at::Tensor hidden_grad;
    if (const at::Tensor& slope = saved[6]; slope.defined() && !at::GradMode::is_enabled() && blocks_suit(g, {down})) {
      const LayerGradients second = blocked_linear_backward(g, if_needed(2, active), down, slope);
      hidden_grad = second.input;
      const LayerGradients first = blocked_linear_backward(hidden_grad, if_needed(1, x), if_needed(0, up));
      result[0] = first.input.defined() ? first.input.view(x.sizes()) : first.input;
      result[1] = first.weight;
      result[2] = second.weight;
    } else {
      if (at::GradMode::is_enabled() || !hidden.defined()) {  // The saved ones have no history.
        hidden = matrix_product({x}, {up, true}, up_bias);
        active = rounded_activation(activation, hidden, product);
      }
      if (context->needs_input_grad(2)) result[2] = matrix_product({g, true}, {active});
      hidden_grad = rounded_activation_backward(activation, matrix_product({g}, {down}), hidden, product);
      if (context->needs_input_grad(0)) result[0] = matrix_product({hidden_grad}, {up});
      if (context->needs_input_grad(1)) result[1] = matrix_product({hidden_grad, true}, {x});
    }
    if (up_bias.defined()) result[3] = bias_grad(hidden_grad);
    if (context->saved_data["down_bias"].toBool()) result[4] = bias_grad(grads[0]);
    return result;
  }
};

// Outside a Function, so that the products see the tangents, and take their plain path.
at::Tensor unfused_linear(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                          at::ScalarType product) {
  return matrix_product({rounded(input, product)}, {rounded(weight, product), true}, bias);
}

bool mkl_is_tuned_here() {
#if defined(__x86_64__) && defined(__GNUC__)
  return at::hasMKL() && __builtin_cpu_is("intel");
#else
  return true;  // Unmeasured, so left to LibTorch.
#endif
}

}  // namespace

std::optional<at::ScalarType> autocast_dtype(const at::Tensor& weight) {
  const at::DeviceType device = weight.device().type();
  if (!at::autocast::is_autocast_available(device) || !at::autocast::is_autocast_enabled(device)) return std::nullopt;
  return at::autocast::get_autocast_dtype(device);
}

bool onednn_is_faster(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                      at::ScalarType product) {
  if (input.numel() * weight.size(0) < kMinWork) return false;
  const auto holds = [](const at::Tensor& tensor, at::ScalarType dtype) {
    return is_plain_memory(tensor) && tensor.is_cpu() && tensor.scalar_type() == dtype;
  };
  return (holds(input, at::kFloat) || holds(input, product)) && holds(weight, at::kFloat) &&
         (!bias.defined() || (holds(bias, at::kFloat) && bias.sizes().equals({weight.size(0)}))) &&
         onednn_supports(product) &&
         (product != at::kFloat || !mkl_is_tuned_here() || fits_blocks(input, {weight, bias}));
}

at::Tensor onednn_linear(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                         at::ScalarType product) {
  if (has_tangent(input, weight, bias)) return unfused_linear(input, weight, bias, product);
  const KernelMark mark("tensordict::linear", 0, weight);
  return LinearFunction::apply(input.contiguous(), weight.contiguous(), contiguous_bias(bias), product);
}

at::Tensor onednn_feed_forward(const at::Tensor& input, const at::Tensor& up_weight, const at::Tensor& up_bias,
                               const at::Tensor& down_weight, const at::Tensor& down_bias, at::ScalarType product,
                               FusedActivation activation) {
  if (has_tangent(input, up_weight, up_bias, down_weight, down_bias)) {
    const at::Tensor hidden = unfused_linear(input, up_weight, up_bias, product);
    return unfused_linear(rounded_activation(activation, hidden, at::kFloat), down_weight, down_bias, product);
  }
  return FeedForwardFunction::apply(input.contiguous(), up_weight.contiguous(), down_weight.contiguous(),
                                    contiguous_bias(up_bias), contiguous_bias(down_bias), product, activation);
}

}  // namespace tensordict::detail
