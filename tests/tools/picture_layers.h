#pragma once

// The layer types for boards and pictures, each beside LibTorch's own.

#include <tensordict/models/modules.h>

#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/functional.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/normalization.h>

namespace tensordict::testing {

struct PictureLayer {
  std::string fields;
  Spec input;
  torch::nn::Sequential oracle;

  std::string yaml() const { return "{in_keys: [x], out_keys: [y], type: " + fields + "}"; }
};

inline std::vector<PictureLayer> picture_layers() {
  using namespace torch::nn;
  using X = const at::Tensor&;
  const auto of = [](const std::function<at::Tensor(at::Tensor)>& function) {
    return Sequential(Functional(function));
  };
  const Spec vector{{6}}, line{{4, 9}}, planes{{6, 5, 7}}, volume{{2, 5, 4, 6}};
  return {
      {"batch_norm", vector, Sequential(BatchNorm1d(6))},
      {"batch_norm, affine: false", line, Sequential(BatchNorm1d(BatchNormOptions(4).affine(false)))},
      {"batch_norm, momentum: 0.3, eps: 0.01", planes,
       Sequential(BatchNorm2d(BatchNormOptions(6).momentum(0.3).eps(0.01)))},
      {"batch_norm", volume, Sequential(BatchNorm3d(2))},
      {"group_norm, groups: 3", planes, Sequential(GroupNorm(3, 6))},
      {"group_norm, groups: 1, affine: false", vector, Sequential(GroupNorm(GroupNormOptions(1, 6).affine(false)))},
      {"conv, out_channels: 4, groups: 2, stride: 2", planes,
       Sequential(Conv2d(Conv2dOptions(6, 4, 3).groups(2).stride(2)))},
      {"conv, out_channels: 6, groups: 6, padding: 1", planes,
       Sequential(Conv2d(Conv2dOptions(6, 6, 3).groups(6).padding(1)))},
      {"conv, out_channels: 8, groups: 4", line, Sequential(Conv1d(Conv1dOptions(4, 8, 3).groups(4)))},
      {"conv, out_channels: 2, groups: 2, kernel_size: 2", volume,
       Sequential(Conv3d(Conv3dOptions(2, 2, 2).groups(2)))},
      {"max_pool, kernel_size: 2", line, of([](X x) { return at::max_pool1d(x, 2); })},
      {"max_pool, kernel_size: 3, stride: 2, padding: 1", planes, of([](X x) { return at::max_pool2d(x, 3, 2, 1); })},
      {"max_pool, kernel_size: 3, stride: 2, padding: 1", volume, of([](X x) { return at::max_pool3d(x, 3, 2, 1); })},
      {"max_pool", planes, of([](X x) { return std::get<0>(at::adaptive_max_pool2d(x, {1, 1})).flatten(1); })},
      {"avg_pool, kernel_size: 3, stride: 1, padding: 1", line, of([](X x) { return at::avg_pool1d(x, 3, 1, 1); })},
      {"avg_pool, kernel_size: 2", planes, of([](X x) { return at::avg_pool2d(x, 2); })},
      {"avg_pool, kernel_size: 2, padding: 1", volume, of([](X x) { return at::avg_pool3d(x, 2, 2, 1); })},
      {"avg_pool", volume, of([](X x) { return at::adaptive_avg_pool3d(x, {1, 1, 1}).flatten(1); })},
      {"reshape, shape: [3, -1, 2]", line, of([](X x) { return x.view({-1, 3, 6, 2}); })},
      {"reshape, shape: []", {{1}}, of([](X x) { return x.squeeze(1); })},
      {"permute, dims: [-1, 0, 1]", planes, of([](X x) { return x.movedim(3, 1); })},
      {"scale, factor: 0.5", {{2, 3}, at::kByte, 256}, of([](X x) { return x / 2; })},
      {"scale, factor: [2, 4], offset: -1", volume,
       of([](X x) { return at::stack({x.select(1, 0) * 2, x.select(1, 1) * 4}, 1) - 1; })}};
}

}  // namespace tensordict::testing
