#pragma once

// The parts of a Transformer that read and write keys. Configs can name each of them.

#include <tensordict/models/transformer.h>

namespace tensordict {

namespace detail {
class Attention;
class FeedForward;
class LayerNorm;
struct BlockCache;
struct Sequence;
}  // namespace detail

/// Where a sequence is, and its mask: bool [..., T], true at real positions.
struct SequenceKeys {
  Key values;
  std::optional<Key> mask = std::nullopt;
  /// If the rows are nodes and the sequences their paths: where `parent` and `depth` are, which have been checked.
  std::optional<Key> forest = std::nullopt;
};

/// Tokens [..., T] or vectors [..., T, features] to vectors [..., T, width] that know their position.
/// Of the options, it reads the decoder's `vocab_size`, `features` and `context`. Rotary positions are the blocks' job.
class SequenceEmbedding : public TensorDictModule {
 public:
  SequenceEmbedding(const TransformerOptions& options, SequenceKeys input, Key output);

  /// [vocab_size, width]; undefined for vectors.
  const at::Tensor& token_weights() const { return tokens_; }
  const SequenceKeys& input() const { return input_; }
  int64_t context() const { return options_.context; }
  bool pure() const override { return true; }

 protected:
  void compute(TensorDict& td) override;
  ModulePtr rebuild(Cloner& cloner) const override;

 private:
  /// For a sequence whose first element is at position `start`.
  at::Tensor embed(const detail::Sequence& input, int64_t start) const;
  at::Tensor look_up(const detail::Sequence& input) const;

  TransformerOptions options_;
  SequenceKeys input_;
  at::Tensor tokens_;
  at::Tensor positions_;
  std::shared_ptr<Linear> projection_;
  std::shared_ptr<detail::LayerNorm> norm_;
};

/// How an attention layer or a block is connected.
struct BlockWiring {
  SequenceKeys input;                                 ///< Vectors [..., T, width].
  std::optional<SequenceKeys> memory = std::nullopt;  ///< A second sequence to attend to,
  int64_t memory_width = 0;                           ///< and its width; 0 is the input's.
  bool causal = false;                                ///< Whether a position sees only itself and earlier ones.
  Key output;
};

/// Attention alone, without norm or residual sum: to the memory if there is one, and otherwise to the input itself.
class MultiHeadAttention : public TensorDictModule {
 public:
  MultiHeadAttention(const TransformerOptions& options, BlockWiring wiring);
  bool pure() const override { return true; }

 protected:
  void compute(TensorDict& td) override;
  ModulePtr rebuild(Cloner& cloner) const override;

 private:
  TransformerOptions options_;
  BlockWiring wiring_;
  std::shared_ptr<detail::Attention> attention_;
};

/// Self-attention, attention to the memory if there is one, and a feed-forward layer, each with norm and residual sum.
class TransformerBlock : public TensorDictModule {
 public:
  /// `depth` is the number of blocks in the stack, which scales the initial weights.
  TransformerBlock(const TransformerOptions& options, BlockWiring wiring, int64_t depth = 1);
  bool pure() const override { return true; }

 protected:
  void compute(TensorDict& td) override;
  ModulePtr rebuild(Cloner& cloner) const override;

 private:
  at::Tensor transform(const detail::Sequence& input, const detail::Sequence& memory, detail::BlockCache* cache) const;

  TransformerOptions options_;
  BlockWiring wiring_;
  std::shared_ptr<detail::LayerNorm> attention_norm_;
  std::shared_ptr<detail::Attention> attention_;
  std::shared_ptr<detail::LayerNorm> cross_attention_norm_;
  std::shared_ptr<detail::Attention> cross_attention_;
  std::shared_ptr<detail::LayerNorm> feed_forward_norm_;
  std::shared_ptr<detail::FeedForward> feed_forward_;
};

}  // namespace tensordict
