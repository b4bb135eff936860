#pragma once

// The parts of a Transformer that work on bare tensors.

#include <tensordict/models/modules/transformer/cache.h>
#include <tensordict/models/transformer.h>
#include <tensordict/nn/kernels/ancestors.h>
#include <tensordict/nn/kernels/norm.h>
#include <tensordict/nn/linear.h>

#include <torch/nn/module.h>

namespace tensordict::detail {

/// The sizes that the options may leave at 0.
int64_t kv_heads_of(const TransformerOptions& options);
int64_t head_width_of(const TransformerOptions& options);
int64_t hidden_width_of(const TransformerOptions& options);

at::Tensor normal_matrix(int64_t rows, int64_t columns, double std);
/// A linear layer with normal weights and a zero bias.
std::shared_ptr<Linear> make_linear(int64_t in_features, int64_t out_features, bool bias, double std);

/// Vectors [..., T, width], and which positions are real: bool [..., T], or undefined for all.
struct Sequence {
  at::Tensor values{};
  at::Tensor mask{};
  Ancestry forest{};  ///< If it is defined, the T positions are its nodes.
};

/// T, or the most nodes on a path of its forest.
int64_t longest_of(const Sequence& x);

/// The options' kind of norm, over a last dimension of `width`.
class LayerNorm : public torch::nn::Module {
 public:
  LayerNorm(const TransformerOptions& options, int64_t width);
  at::Tensor forward(const at::Tensor& x) const;
  Normalization definition() const { return {weight_, bias_, eps_, !rms_}; }

 private:
  int64_t width_;
  bool rms_;
  double eps_;
  at::Tensor weight_;
  at::Tensor bias_;
};

/// Multi-head attention: of a sequence to itself, or, if `memory_width` is positive, to another.
class Attention : public torch::nn::Module {
 public:
  Attention(const TransformerOptions& options, int64_t memory_width, double out_std);

  /// With a cache, `x` is the start of the sequence or the one position that follows what the cache holds.
  at::Tensor attend_self(const Sequence& x, bool causal, AttentionCache* cache = nullptr) const;
  /// With a cache, `memory` is projected only the first time.
  at::Tensor attend_to(const at::Tensor& x, const Sequence& memory, AttentionCache* cache = nullptr) const;

 private:
  /// Queries, keys and values side by side, after their norms and rotation. `x` begins at position `start`.
  at::Tensor project(const Sequence& x, int64_t start) const;
  double dropout() const { return is_training() ? dropout_ : 0; }
  at::Tensor attend_last(const at::Tensor& query, const AttentionCache& cache) const;
  at::Tensor mix(const at::Tensor& query, const at::Tensor& keys, const at::Tensor& values, const at::Tensor& mask,
                 bool causal) const;

  TransformerOptions options_;
  int64_t heads_;
  int64_t kv_heads_;
  int64_t head_width_ = 0;
  bool rotary_;
  double dropout_;
  std::shared_ptr<LayerNorm> query_norm_;
  std::shared_ptr<LayerNorm> key_norm_;
  std::shared_ptr<Linear> qkv_;
  std::shared_ptr<Linear> query_;
  std::shared_ptr<Linear> key_value_;
  std::shared_ptr<Linear> out_;
};

class FeedForward : public torch::nn::Module {
 public:
  FeedForward(const TransformerOptions& options, double out_std);
  at::Tensor forward(const at::Tensor& x) const;

 private:
  TransformerOptions::Activation activation_;
  std::shared_ptr<Linear> gate_;
  std::shared_ptr<Linear> up_;
  std::shared_ptr<Linear> down_;
};

}  // namespace tensordict::detail
