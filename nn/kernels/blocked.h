#pragma once

// The float32 layers of linear.h in blocks of rows, for weights that stay in a core's cache. A block goes through all
// of a layer's steps at once, and the threads meet less often than with one product after another.

#include <tensordict/nn/kernels/pointwise.h>

namespace tensordict::detail {

/// The bias may be undefined.
struct LayerWeights {
  at::Tensor weight;
  at::Tensor bias{};
};

/// Whether the functions below may take these as an input or a gradient, and as a layer, and are the faster way.
bool blocks_suit(const at::Tensor& rows, const LayerWeights& layer);

at::Tensor blocked_linear(const at::Tensor& input, const LayerWeights& layer);

struct FeedForwardPass {
  at::Tensor output;
  at::Tensor active;  ///< [rows, hidden width], whose rows are not adjacent
  at::Tensor slope;   ///< Of the activation, laid out likewise.
};

FeedForwardPass blocked_feed_forward(const at::Tensor& input, const LayerWeights& up, const LayerWeights& down,
                                     FusedActivation activation);

struct LayerGradients {
  at::Tensor input;
  at::Tensor weight;
};

/// The input's gradient needs `weight` and the weight's needs `input`; each is left out if that is undefined.
/// With `slope`, the input's gradient is multiplied by it, and laid out as it is.
LayerGradients blocked_linear_backward(const at::Tensor& grad, const at::Tensor& input, const at::Tensor& weight,
                                       const at::Tensor& slope = {});

}  // namespace tensordict::detail
