#pragma once

#include <catch2/catch_test_macros.hpp>
#include <torch/csrc/autograd/autograd.h>
#include <torch/types.h>

#include <vector>

namespace tensordict::testing {

using Tensors = std::vector<at::Tensor>;

inline at::Tensor leaf(at::IntArrayRef sizes) { return torch::randn(sizes).requires_grad_(); }

/// The gradient of each input, then the output.
inline Tensors with_gradients(const at::Tensor& output, const Tensors& inputs) {
  const at::Tensor weights = at::arange(output.numel(), at::kFloat).sin().view(output.sizes());
  Tensors all = torch::autograd::grad({output}, inputs, {weights});
  all.push_back(output.detach());
  return all;
}

inline void check_close(const Tensors& got, const Tensors& expected, double tolerance) {
  REQUIRE(got.size() == expected.size());
  for (std::size_t i = 0; i < got.size(); ++i) {
    CAPTURE(i);
    REQUIRE(got[i].sizes() == expected[i].sizes());
    CHECK((got[i] - expected[i]).abs().max().item<double>() <= tolerance * expected[i].abs().max().item<double>());
  }
}

}  // namespace tensordict::testing
