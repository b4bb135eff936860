#include <tensordict/core/support/message.h>
#include <tensordict/nn/kernels/linear.h>
#include <tensordict/nn/kernels/operands.h>
#include <tensordict/nn/kernels/widening.h>
#include <tensordict/nn/linear.h>
#include <tensordict/nn/support/blank.h>
#include <tensordict/nn/support/eager.h>
#include <tensordict/nn/support/one_call.h>

#include <ATen/ops/empty.h>
#include <ATen/ops/linear.h>

#include <cmath>
#include <ostream>

namespace tensordict {

namespace {

at::Tensor linear_call(const at::Tensor& input, const at::Tensor& weight, const std::optional<at::Tensor>& bias) {
  return fast_linear(input, weight, bias.value_or(at::Tensor()));
}

}  // namespace

at::Tensor fast_linear(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias) {
  if (weight.dim() != 2 || input.dim() == 0 || input.size(-1) != weight.size(1)) {
    detail::fail<ShapeError>("linear: an input of shape ", input.sizes(), " does not fit a weight of shape ",
                             weight.sizes(), ", which is [out, in]");
  }
  if (detail::BlankWeights::active()) {
    at::DimVector sizes(input.sizes());
    sizes.back() = weight.size(0);
    return input.new_zeros(sizes);
  }
  if (detail::is_sketching())
    return detail::as_one_call<linear_call>("fast_linear").call(input, weight, detail::if_defined(bias));
  const std::optional<at::ScalarType> autocast = detail::autocast_dtype(weight);
  if (!autocast && input.scalar_type() == at::kFloat &&
      (weight.scalar_type() == at::kBFloat16 || weight.scalar_type() == at::kHalf)) {
    return detail::widening_linear(input, weight, bias);
  }
  const at::ScalarType product = autocast.value_or(weight.scalar_type());
  if (detail::onednn_is_faster(input, weight, bias, product)) {
    return detail::onednn_linear(input, weight, bias, product);
  }
  at::Tensor output = at::linear(input, weight, bias);
  return autocast ? output.to(weight.scalar_type()) : output;
}

Linear::Linear(int64_t in_features, int64_t out_features, bool with_bias)
    : in_features_(in_features), out_features_(out_features), with_bias_(with_bias) {
  if (in_features < 1 || out_features < 1) {
    detail::fail<ShapeError>("Linear: the widths must be positive, but are ", in_features, " and ", out_features);
  }
  Linear::reset();
}

void Linear::reset() {
  const double bound = 1 / std::sqrt(static_cast<double>(in_features_));
  weight = register_parameter("weight", detail::BlankWeights::active()
                                            ? detail::BlankWeights::matrix(out_features_, in_features_)
                                            : at::empty({out_features_, in_features_}).uniform_(-bound, bound));
  if (with_bias_) bias = register_parameter("bias", at::empty({out_features_}).uniform_(-bound, bound));
}

void Linear::pretty_print(std::ostream& stream) const {
  stream << "Linear(" << in_features_ << ", " << out_features_ << (with_bias_ ? ")" : ", no bias)");
}

}  // namespace tensordict
