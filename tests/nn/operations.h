#pragma once

// A function for each kind of operation and layer that a plan has kernels for, and for a few that it has none for.

#include "nn/differences.h"

namespace tensordict::testing {

using X = const Tensor&;
using S = Custom&;

/// From [rows, 6] to [rows, 6]. Its weights are [6, 6], [6] and [6].
struct Operation {
  const char* name;
  Custom::Function function;
  bool has_kernels = true;
};

inline Tensor labels(X x) { return x.argmax(1); }

inline const std::vector<Operation>& operations() {
  static const std::vector<Operation> all{
      {"linear", [](X x, S s) { return at::linear(x, s.w[0], s.w[1]); }},
      {"linear and relu", [](X x, S s) { return at::linear(x, s.w[0]).relu_(); }},
      {"tied products", [](X x, S s) { return x.matmul(s.w[0]).relu().matmul(s.w[0].t()) + x.mm(s.w[0]); }},
      {"product in place", [](X x, S s) { return x.clone().addmm_(x, s.w[0]) + at::addmm(x, x, s.w[0]); }},
      {"vectors", [](X x, S s) { return x * x.matmul(s.w[1]).unsqueeze(1) * s.w[1].dot(s.w[2]); }},
      {"batched products",
       [](X x, S) {
         return x.view({-1, 2, 3}).bmm(x.reshape({-1, 2, 3}).mT()).flatten(1).repeat({1, 2}).slice(1, 1, 7);
       }},
      {"arithmetic", [](X x, S s) { return (2 - x) * s.w[1] / (s.w[2].abs() + 1) + at::sub(x, s.w[2], 3); }},
      {"fused arithmetic",
       [](X x, S s) { return at::addcmul(x, x, s.w[1], 0.5).addcdiv(x, x.square() + 1).lerp(x, 0.7); }},
      {"powers",
       [](X x, S) { return (x.abs() + 1).pow(-0.5) + x.tanh().pow(3) + (x.square() + 1).sqrt().reciprocal(); }},
      {"logarithms",
       [](X x, S) {
         return x.abs().log1p() + (x.square() + 1).log() - (-x.abs()).exp() + (x.tanh() / 2).atanh() +
                x.sin() * (3 * x).cos();
       }},
      {"gates", [](X x, S) { return x.sigmoid() * x.tanh() + at::silu(x) - at::softplus(x) + at::mish(-x) / 2; }},
      {"gelu", [](X x, S) { return at::gelu(x) + at::gelu(-x, "tanh"); }},
      {"kinks",
       [](X x, S) {
         return at::leaky_relu(x, 0.2) + at::elu(x, 0.5) + at::relu6(4 * x) + at::hardtanh(x) - at::selu(x) / 2 +
                at::hardswish(3 * x) / 8 - at::hardsigmoid(3 * x);
       }},
      {"bounds", [](X x, S s) { return at::maximum(x.clamp(-1, 1), s.w[1]).clamp_max(0.5) + at::minimum(x, s.w[2]); }},
      {"masks",
       [](X x, S s) {
         return at::where((x > 0) & ~(x >= s.w[1]), x, -1).masked_fill((x < -1) | x.isnan(), 2) * (x != 0);
       }},
      {"special values", [](X x, S) { return x.nan_to_num(1, 2, 3) + x.isfinite(); }},
      {"layer norm", [](X x, S s) { return at::layer_norm(x, {6}, s.w[1], s.w[2]) + at::layer_norm(x, {6}); }},
      {"rms norm", [](X x, S s) { return at::rms_norm(x, {6}, s.w[1], 1e-3); }},
      {"batch norm",
       [](X x, S s) {
         return at::batch_norm(x, s.w[1], s.w[2], s.mean, s.variance, s.is_training() && x.size(0) > 2, 0.1, 1e-2,
                               false);
       }},
      {"group norm",
       [](X x, S s) { return at::group_norm(at::stack({x, x.tanh()}, 2), 2, s.w[1], s.w[2], 1e-2).sum(2); }},
      {"softmax", [](X x, S) { return x.softmax(1) + x.log_softmax(-1) + x.softmax(0) - x.log_softmax(0) / 8; }},
      {"sums", [](X x, S) { return x - x.mean(0) + x.sum(1, true) / 4 + x.mean() + x.logsumexp(1, true); }},
      {"extremes", [](X x, S) { return x - x.amax(1, true) + std::get<0>(x.min(0)); }},
      {"spreads",
       [](X x, S) {
         return x / (x.var(1, true, true) + 1) + (x + at::arange(6)).std(1, true, true) + x.norm(2, 1, true);
       }},
      {"losses",
       [](X x, S s) {
         return at::mse_loss(x, x.tanh(), 0) / 8 + at::huber_loss(x, s.w[1].expand_as(x), 1, 0.5) +
                at::smooth_l1_loss(x, -x, 0, 0.5);
       }},
      {"cross entropy",
       [](X x, S s) {
         return x + at::cross_entropy_loss(x, labels(-x), s.variance, 0, 2).unsqueeze(1) +
                at::cross_entropy_loss(x, labels(x));
       }},
      {"look-ups",
       [](X x, S s) {
         return x + at::embedding(s.w[0], labels(x), 1) + s.w[0].index({labels(x) - 6}) * at::one_hot(labels(x), 6);
       }},
      {"gathers", [](X x, S s) { return x.gather(1, labels(x).unsqueeze(1)) + x.index_select(1, s.w[0].argmax(0)); }},
      {"scatters",
       [](X x, S s) {
         return x.scatter(1, labels(x).unsqueeze(1), 0)
             .scatter_add(1, labels(-x).unsqueeze(1), x.slice(1, 0, 1))
             .index_add(1, s.w[0].argmax(0), x);
       }},
      {"joins",
       [](X x, S) {
         const auto parts = x.chunk(3, 1);
         return at::cat({parts[2], at::stack({x.select(1, -1), x.select(1, 0)}, 1), parts[0]}, 1);
       }},
      {"views",
       [](X x, S) { return x.reshape({-1, 2, 3}).transpose(1, 2).flatten(1) + x.slice(1, 0, 6, 2).repeat({1, 2}); }},
      {"padding", [](X x, S) { return at::constant_pad_nd(x, {2, -2}, 0.5); }},
      {"writes through views",
       [](X x, S s) {
         Tensor y = x.new_empty({x.size(0), 7});
         const Tensor early = y.narrow(1, 1, 6);
         y.narrow(1, 0, 6).copy_(x);
         y.select(1, 6).fill_(2);
         y.t()[2].add_(s.w[1][0]);
         return early * 1;
       }},
      {"detached", [](X x, S s) { return x + (x.round() - x).detach() * s.w[1].detach(); }},
      {"without gradients",
       [](X x, S s) {
         Tensor scale;
         {
           const at::NoGradGuard no_grad;
           scale = (x * s.w[2]).abs().mean(0);
           s.mean.lerp_(scale, 0.25);
         }
         return x / (scale + 1) + s.mean.clone();
       }},
      {"made tensors",
       [](X x, S) {
         return x * torch::tensor({1., 2., 3., -1., -2., 0.5}) + torch::zeros({x.size(0), 6}).add_(x) +
                torch::ones({6});
       }},
      {"casts", [](X x, S) { return (x.to(at::kDouble) * 3).to(at::kFloat) + (x > 0).sum(1, true); }},
      {"dropout", [](X x, S s) { return at::dropout(x, 0.3, s.is_training()) + at::randn_like(x); }},
      {"no kernel", [](X x, S) { return x.cumsum(1).tanh() * x.sigmoid() + std::get<0>(x.sort(1)) / 2; }, false}};
  return all;
}

inline const std::vector<std::vector<int64_t>> kShapes{{6, 6}, {6}, {6}};

struct Layer {
  const char* name;
  std::vector<int64_t> input;
  std::vector<std::vector<int64_t>> weights;
  Custom::Function function;
  bool has_kernels = true;
};

inline Tensor attend(X x, const Tensor& mask, bool causal) {
  const auto qkv = x.unflatten(-1, {3, 3, -1}).transpose(1, 3).unbind(2);
  return at::scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], mask.defined() ? std::optional(mask) : std::nullopt,
                                          0, causal);
}

inline const std::vector<Layer>& layers() {
  static const std::vector<Layer> all{
      {"wide products",
       {300, 70},
       {{130, 70}, {130}, {17, 130}, {1, 17}},
       [](X x, S s) { return at::linear(at::linear(at::linear(x, s.w[0], s.w[1]).tanh(), s.w[2]).relu(), s.w[3]); }},
      {"one row",
       {1, 70},
       {{33, 70}, {33}, {40, 33}},
       [](X x, S s) { return at::linear(at::linear(x, s.w[0], s.w[1]).relu(), s.w[2]); }},
      {"a deep product",
       {200, 600},
       {{90, 600}, {90}},
       [](X x, S s) { return at::layer_norm(at::linear(x, s.w[0]), {90}, s.w[1]).softmax(1).square(); }},
      {"a wide layer",
       {20, 300},
       {{333, 300}, {333}, {270, 333}},
       [](X x, S s) { return at::linear(at::linear(x, s.w[0] / 8, s.w[1]).relu(), s.w[2]); }},
      {"a norm of many rows",
       {4200, 64},
       {{64}, {64}},
       [](X x, S s) { return at::layer_norm(x, {64}, s.w[0], s.w[1]).square().mean(0).unsqueeze(0).expand_as(x); }},
      {"a residual block",
       {12, 6, 7, 5},
       {{6, 6, 3, 3}, {6}, {6}},
       [](X x, S s) {
         const Tensor h = at::conv2d(x, s.w[0], {}, 1, at::IntArrayRef{1}).tanh();
         const Tensor normal = at::batch_norm(at::conv2d(h, s.w[0], {}, 1, at::IntArrayRef{1}), s.w[1], s.w[2], s.mean,
                                              s.variance, true, 0.1, 1e-5, false);
         return at::avg_pool2d(at::max_pool2d((h + normal).relu_(), 2), 2).flatten(1);
       }},
      {"conv1d",
       {9, 3, 7},
       {{20, 3, 3}, {20}},
       [](X x, S s) { return at::conv1d(x, s.w[0], s.w[1], 1, at::IntArrayRef{1}); }},
      {"conv2d",
       {30, 4, 10, 9},
       {{16, 4, 3, 3}, {16}, {70, 16, 2, 3}},
       [](X x, S s) { return at::conv2d(at::conv2d(x, s.w[0], s.w[1]).relu(), s.w[2], {}, {2, 1}, {1, 2}); }},
      {"dilated conv2d",
       {2, 5, 9, 9},
       {{3, 5, 3, 2}},
       [](X x, S s) {
         return at::conv2d(x.contiguous(at::MemoryFormat::ChannelsLast), s.w[0], {}, {1, 2}, {2, 1}, {2, 3});
       }},
      {"conv3d", {2, 2, 4, 5, 4}, {{5, 2, 2, 3, 1}}, [](X x, S s) { return at::conv3d(x, s.w[0]); }},
      {"grouped conv2d",
       {2, 4, 5, 5},
       {{6, 2, 3, 3}},
       [](X x, S s) { return at::conv2d(x, s.w[0], {}, 1, at::IntArrayRef{0}, 1, 2).tanh() * 2; }},
      {"padded groups",
       {20, 6, 7, 5},
       {{6, 6, 1, 1}, {12, 2, 3, 3}, {12}, {24, 1, 2, 1}},
       [](X x, S s) {
         const Tensor h = at::conv2d(at::conv2d(x, s.w[0]), s.w[1], s.w[2], 2, at::IntArrayRef{1}, 1, 3).tanh();
         return at::conv2d(h, s.w[3], {}, 1, at::IntArrayRef{0}, 1, 12);
       }},
      {"depthwise conv2d",
       {13, 19, 8, 7},
       {{19, 1, 3, 3}, {19}, {19, 1, 2, 3}},
       [](X x, S s) {
         const Tensor h = at::conv2d(x, s.w[0], s.w[1], 1, at::IntArrayRef{1}, 1, 19).tanh();
         return at::conv2d(h, s.w[2], {}, {2, 1}, at::IntArrayRef{0, 2}, {1, 2}, 19);
       }},
      {"depthwise conv1d",
       {3, 4, 9},
       {{4, 1, 1}},
       [](X x, S s) { return at::conv1d(x, s.w[0], {}, 2, at::IntArrayRef{0}, 1, 4); }},
      {"max pooling", {11, 18, 9, 8}, {}, [](X x, S) { return at::max_pool2d(at::max_pool2d(x.relu(), 3, 2, 1), 2); }},
      {"average pooling",
       {11, 5, 9, 8},
       {},
       [](X x, S) { return at::adaptive_avg_pool2d(at::avg_pool2d(at::avg_pool2d(x, 3, 2, 1), 2).tanh(), {1, 1}); }},
      {"batch norm of pictures",
       {40, 6, 9, 8},
       {{6}, {6}},
       [](X x, S s) { return at::batch_norm(x, s.w[0], s.w[1], s.mean, s.variance, true, 0.1, 1e-5, false).relu(); }},
      {"attention", {7, 12, 72}, {}, [](X x, S) { return attend(x, {}, false).square(); }},
      {"causal attention", {2, 5, 171}, {}, [](X x, S) { return attend(x, {}, true).square(); }},
      {"masked attention",
       {9, 3, 18},
       {},
       [](X x, S) { return attend(x, x.slice(2, 0, 3).unsqueeze(1) > 0, false).square(); }},
      {"long attention", {2, 40, 18}, {}, [](X x, S) { return attend(x * 2, {}, true).square(); }, false},
      {"gru",
       {4, 5, 3},
       {{21, 3}, {21, 7}, {21}, {21}},
       [](X x, S s) { return std::get<0>(at::gru(x, x.new_zeros({1, 4, 7}), s.w, true, 1, 0, true, false, true)); }},
      {"lstm cells",
       {4, 3},
       {{28, 3}, {28, 7}, {28}, {28}},
       [](X x, S s) {
         Tensor h = x.new_zeros({4, 7}), c = h;
         for (int t = 0; t < 3; ++t) std::tie(h, c) = at::lstm_cell(x, {h, c}, s.w[0], s.w[1], s.w[2], s.w[3]);
         return h;
       }},
      {"lstm",
       {4, 5, 3},
       {{28, 3}, {28, 7}, {28}, {28}},
       [](X x, S s) {
         return std::get<0>(
             at::lstm(x, {x.new_zeros({1, 4, 7}), x.new_zeros({1, 4, 7})}, s.w, true, 1, 0, true, false, true));
       },
       false}};
  return all;
}

}  // namespace tensordict::testing
