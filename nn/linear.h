#pragma once

#include <ATen/core/Tensor.h>
#include <torch/nn/cloneable.h>

#include <cstdint>
#include <iosfwd>

namespace tensordict {

/// `at::linear` for `input` [..., in], `weight` [out, in] and an optional `bias` [out], whose forward and backward
/// products run on oneDNN where that is faster. The same shapes and threads always give the same bits.
/// Under autocast only the products are in low precision: the result has the weight's dtype.
at::Tensor fast_linear(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias = {});

/// `torch::nn::Linear`, with the same parameter names and initial values, on `fast_linear`.
class Linear : public torch::nn::Cloneable<Linear> {
 public:
  Linear(int64_t in_features, int64_t out_features, bool with_bias = true);

  at::Tensor forward(const at::Tensor& input) const { return fast_linear(input, weight, bias); }
  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  at::Tensor weight;  ///< [out, in]
  at::Tensor bias;    ///< [out], or undefined

 private:
  int64_t in_features_;
  int64_t out_features_;
  bool with_bias_;
};

}  // namespace tensordict
