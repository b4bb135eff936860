#include <tensordict/models/profile/event.h>

#include <algorithm>
#include <unordered_map>

namespace tensordict::detail {
namespace {

using Operands = c10::ArrayRef<const c10::IValue>;

double elements(const c10::IValue& tensor) { return static_cast<double>(tensor.toTensor().numel()); }
double extent(const c10::IValue& tensor, int64_t dim) { return static_cast<double>(tensor.toTensor().size(dim)); }

/// The factors are the inputs from `kFirst` on.
template <std::size_t kFirst>
Flops product_flops(Operands in) {
  return {2 * elements(in[kFirst]) * (in[kFirst + 1].toTensor().dim() > 1 ? extent(in[kFirst + 1], -1) : 1)};
}

/// A convolution applies one filter for each element of its output, or of its input if it is transposed.
double filter_flops(const c10::IValue& weight) { return 2 * elements(weight) / std::max(extent(weight, 0), 1.0); }

Flops convolution_flops(Operands in) {
  const bool transposed = in[6].toBool();
  return transposed ? Flops{elements(in[0]) * filter_flops(in[1])} : Flops{0, filter_flops(in[1])};
}

Flops convolution_backward_flops(Operands in) {
  const bool transposed = in[7].toBool();
  const c10::List<bool> wanted = in[10].toBoolList();  // the gradients of the input, the weight and the bias
  return {elements(in[transposed ? 1 : 0]) * filter_flops(in[2]) * (wanted.get(0) + wanted.get(1))};
}

/// Queries, keys and values are the inputs from `kFirst` on. A backward pass has twice the products.
template <std::size_t kFirst, int kTimes>
Flops attention_flops(Operands in) {
  const double queries = elements(in[kFirst]) / std::max(extent(in[kFirst], -1), 1.0);
  return {2 * kTimes * queries * extent(in[kFirst + 1], -2) * (extent(in[kFirst], -1) + extent(in[kFirst + 2], -1))};
}

template <int kTimes>
Flops recurrent_flops(Operands in) {
  return {2 * kTimes * extent(in[0], 0) * extent(in[0], 1) * (elements(in[1]) + elements(in[2]))};
}

}  // namespace

std::optional<Flops> flops_of(std::string_view name, Operands inputs) {
  static const std::unordered_map<std::string_view, Flops (*)(Operands)> formulas{
      {"aten::mm", product_flops<0>},
      {"aten::bmm", product_flops<0>},
      {"aten::mv", product_flops<0>},
      {"aten::dot", product_flops<0>},
      {"aten::addmm", product_flops<1>},
      {"aten::addmm_", product_flops<1>},
      {"aten::addmv", product_flops<1>},
      {"aten::addbmm", product_flops<1>},
      {"aten::baddbmm", product_flops<1>},
      {"aten::baddbmm_", product_flops<1>},
      {"aten::_addmm_activation", product_flops<1>},
      {"aten::convolution", convolution_flops},
      {"aten::convolution_backward", convolution_backward_flops},
      {"aten::mkldnn_rnn_layer", recurrent_flops<1>},
      {"aten::mkldnn_rnn_layer_backward", recurrent_flops<2>},
      {"aten::_scaled_dot_product_flash_attention_for_cpu", attention_flops<0, 1>},
      {"aten::_scaled_dot_product_flash_attention_for_cpu_backward", attention_flops<1, 2>},
      {"aten::_scaled_dot_product_flash_attention", attention_flops<0, 1>},
      {"aten::_scaled_dot_product_flash_attention_backward", attention_flops<1, 2>},
      {"aten::_scaled_dot_product_efficient_attention", attention_flops<0, 1>},
      {"aten::_scaled_dot_product_efficient_attention_backward", attention_flops<1, 2>}};
  const auto formula = formulas.find(name);
  return formula != formulas.end() ? std::optional(formula->second(inputs)) : std::nullopt;
}

}  // namespace tensordict::detail
