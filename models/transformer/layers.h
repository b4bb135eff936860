#pragma once

// The parts of a Transformer that work on bare tensors.

#include <tensordict/models/transformer.h>
#include <tensordict/nn/linear.h>

#include <torch/nn/module.h>

namespace tensordict::detail {

/// Throws ConfigError if the options that shape a block are out of range.
void check_block_options(const TransformerOptions& options);

/// A linear layer with normal weights and a zero bias.
std::shared_ptr<Linear> make_linear(int64_t in_features, int64_t out_features, bool bias, double std);

/// Vectors [..., T, width], and which positions are real: bool [..., T], or undefined for all.
struct Sequence {
  at::Tensor values{};
  at::Tensor mask{};
};

/// The keys and values that an attention layer has seen, each [B, heads, capacity, width / heads].
struct AttentionCache {
  int64_t capacity = 0;
  int64_t length = 0;
  at::Tensor keys{};
  at::Tensor values{};
};

struct BlockCache {
  AttentionCache self;
  AttentionCache cross;
};

class LayerNorm : public torch::nn::Module {
 public:
  explicit LayerNorm(const TransformerOptions& options);
  at::Tensor forward(const at::Tensor& x) const { return at::layer_norm(x, weight_.sizes(), weight_, bias_, eps_); }

 private:
  at::Tensor weight_;
  at::Tensor bias_;
  double eps_;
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
  std::vector<at::Tensor> split_heads(const at::Tensor& packed, int64_t parts) const;
  at::Tensor mix(const at::Tensor& query, const at::Tensor& keys, const at::Tensor& values, const at::Tensor& mask,
                 bool causal) const;

  int64_t width_;
  int64_t heads_;
  double dropout_;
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
  std::shared_ptr<Linear> up_;
  std::shared_ptr<Linear> down_;
};

}  // namespace tensordict::detail
