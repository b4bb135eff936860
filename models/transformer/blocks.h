#pragma once

// The parts of a Transformer that read and write keys. Configs can name each of them.

#include <tensordict/models/transformer/layers.h>
#include <tensordict/nn/sequential.h>

namespace tensordict::detail {

/// Where a sequence and its mask are.
struct SequenceKeys {
  Key values;
  std::optional<Key> mask = std::nullopt;
};

/// The keys of `first`, then those of `second`.
Keys flatten(const std::optional<SequenceKeys>& first, const std::optional<SequenceKeys>& second);

/// Tokens [..., T] or vectors [..., T, features] to vectors [..., T, width] that know their position.
/// Of the options, it reads the decoder's `vocab_size`, `features` and `context`.
class SequenceEmbedding : public TensorDictModule {
 public:
  SequenceEmbedding(const TransformerOptions& options, SequenceKeys input, Key output);

  /// For a sequence whose first element is at position `start`.
  at::Tensor embed(const Sequence& input, int64_t start) const;
  /// [vocab_size, width]; undefined for vectors.
  const at::Tensor& token_weights() const { return tokens_; }
  const SequenceKeys& input() const { return input_; }
  int64_t context() const { return options_.context; }

 private:
  void compute(TensorDict& td) override;
  at::Tensor look_up(const Sequence& input) const;

  TransformerOptions options_;
  SequenceKeys input_;
  at::Tensor tokens_;
  at::Tensor positions_;
  std::shared_ptr<Linear> projection_;
};

/// How an attention layer or a block is connected.
struct BlockWiring {
  SequenceKeys input;
  std::optional<SequenceKeys> memory = std::nullopt;
  int64_t memory_width = 0;
  bool causal = false;
  Key output;
};

/// Attention alone, without norm or residual sum: to the memory if there is one, and otherwise to the input itself.
class MultiHeadAttention : public TensorDictModule {
 public:
  MultiHeadAttention(const TransformerOptions& options, BlockWiring wiring);

 private:
  void compute(TensorDict& td) override;

  BlockWiring wiring_;
  std::shared_ptr<Attention> attention_;
};

struct BlockCache {
  AttentionCache self;
  AttentionCache cross;
};

/// Self-attention, attention to the memory if there is one, and a feed-forward layer, each with norm and residual sum.
class TransformerBlock : public TensorDictModule {
 public:
  /// `depth` is the number of blocks in the stack.
  TransformerBlock(const TransformerOptions& options, BlockWiring wiring, int64_t depth);

  at::Tensor transform(const Sequence& input, const Sequence& memory, BlockCache* cache) const;

 private:
  void compute(TensorDict& td) override;

  BlockWiring wiring_;
  bool pre_norm_;
  double dropout_;
  std::shared_ptr<Norm> attention_norm_;
  std::shared_ptr<Attention> attention_;
  std::shared_ptr<Norm> cross_attention_norm_;
  std::shared_ptr<Attention> cross_attention_;
  std::shared_ptr<Norm> feed_forward_norm_;
  std::shared_ptr<FeedForward> feed_forward_;
};

/// An encoder or a decoder: an embedding, `depth` blocks and, if they normalise first, a closing norm.
class TransformerStack : public SequentialTensorDict {
 public:
  TransformerStack(const TransformerOptions& options, const BlockWiring& wiring, int64_t depth);

  const SequenceEmbedding& embedding() const;
  /// The output for `tokens`, which begin at position `start`. With `caches`, one for each block, they follow on what
  /// those hold.
  at::Tensor extend(const at::Tensor& tokens, int64_t start, const Sequence& memory,
                    std::vector<BlockCache>& caches) const;
};

}  // namespace tensordict::detail
