#pragma once

#include <tensordict/nn/module.h>

#include <cstdint>
#include <memory>
#include <optional>

namespace tensordict {

class Linear;

namespace detail {
class TransformerStack;
}  // namespace detail

/// A decoder alone by default. Give `encoder_layers` for an encoder-decoder, and no `decoder_layers` for an encoder.
struct TransformerOptions {
  enum class Activation : std::uint8_t { Gelu, GeluTanh, Relu, Silu, SquaredRelu };
  enum class Positions : std::uint8_t { Learned, Sinusoidal, None, Rotary };
  enum class Pool : std::uint8_t { None, Last, Mean };
  enum class Norm : std::uint8_t { Layer, Rms };
  enum class Attend : std::uint8_t { Sequence, Ancestors };

  int64_t width = 128;
  int64_t heads = 4;
  int64_t encoder_layers = 0;
  int64_t decoder_layers = 4;
  int64_t hidden_width = 0;  ///< Of the feed-forward layers; 0 is four times `width`.

  int64_t vocab_size = 256;       ///< The decoder reads tokens [..., T] below this,
  int64_t features = 0;           ///< or, if this is positive, vectors [..., T, features].
  int64_t context = 256;          ///< The greatest T.
  int64_t source_vocab_size = 0;  ///< The same three for the encoder; 0 is `vocab_size`.
  int64_t source_features = 0;
  int64_t source_context = 0;  ///< 0 is `context`.

  /// The output's width. With 0, a decoder of tokens gives logits and any other model its `width` features.
  int64_t out_features = 0;
  /// Reduces [..., T, out] to [..., out], over the real positions.
  Pool pool = Pool::None;
  /// Whether logits over the vocabulary use the weights of the token embedding.
  bool tie_head = true;

  bool pre_norm = true;  ///< Normalises before each sublayer and at the end, or else after each residual sum.
  bool bias = true;      ///< In the linear layers and the norms.
  Activation activation = Activation::Gelu;
  Positions positions = Positions::Learned;
  double dropout = 0;
  double norm_eps = 1e-5;
  /// Of the initial weights. Those that write to the residual stream are divided by sqrt(2 * layers).
  double init_std = 0.02;
  std::optional<double> attention_dropout{};  ///< Of the attention weights, if it is not `dropout`.
  std::optional<double> embedding_dropout{};  ///< Of the embeddings, if it is not `dropout`.

  int64_t kv_heads = 0;    ///< Heads of keys and values, each shared by a group of `heads`; 0 is one for each.
  int64_t head_width = 0;  ///< 0 is `width / heads`.
  bool gated = false;      ///< Whether a feed-forward layer is down(activation(gate(x)) * up(x)).

  Norm norm = Norm::Layer;
  bool norm_weights = true;     ///< Whether the norms have weights. An RMS norm never has a bias.
  bool qk_norm = false;         ///< Normalises each head's queries and keys.
  bool embedding_norm = false;  ///< Normalises the embeddings.

  /// Rotary positions turn pair i of a head's features by `rotary_base`^(-2i / head width) for each position.
  double rotary_base = 10000;
  /// Divides those rates. If the two wavelengths are given, in positions, it divides only the rates of waves beyond the
  /// long one, leaves those below the short one, and blends between them, as Llama 3 does.
  double rotary_stretch = 1;
  double rotary_short_wave = 0;
  double rotary_long_wave = 0;

  /// In place of `bias`: for queries, keys and values, for attention's output, and for the feed-forward layers.
  std::optional<bool> qkv_bias{};
  std::optional<bool> attention_out_bias{};
  std::optional<bool> feed_forward_bias{};

  bool zero_init = false;  ///< Starts the layers that write to the residual stream, and an untied head, at zero.
  std::optional<double> embedding_std{};  ///< Of the initial tables of tokens and positions, if it is not `init_std`.

  /// With `Ancestors`, a decoder reads a forest: a token or a vector for each node, and `parent`. A node's output is
  /// the one that ends its path from the root as a sequence, under the same weights, and `context` is the most levels.
  Attend attend = Attend::Sequence;
};

/// Where a Transformer reads and writes. A mask is bool [..., T], true at real positions; without one, all are real.
struct TransformerKeys {
  Key source = "source";
  std::optional<Key> source_mask = "source_mask";
  Key tokens = "tokens";
  std::optional<Key> tokens_mask = std::nullopt;
  Key output = "logits";
};

/// An encoder over `source`, a causal decoder over `tokens`, or both. Takes any number of batch dimensions.
class Transformer : public TensorDictModule {
 public:
  /// Throws ConfigError if the options do not fit together.
  explicit Transformer(const TransformerOptions& options, const TransformerKeys& keys = {});

  const TransformerOptions& options() const { return options_; }
  const TransformerKeys& keys() const { return keys_; }
  bool pure() const override { return typeid(*this) == typeid(Transformer); }

 protected:
  void compute(TensorDict& td) override;
  ModulePtr rebuild(Cloner& cloner) const override;

 private:
  /// The stacks' own tensordict, after the encoder has run.
  TensorDict encode(const TensorDict& td) const;
  at::Tensor project(const at::Tensor& hidden) const;

  TransformerOptions options_;
  TransformerKeys keys_;
  std::shared_ptr<detail::TransformerStack> encoder_;
  std::shared_ptr<detail::TransformerStack> decoder_;
  std::shared_ptr<Linear> head_;
  bool tied_ = false;
};

}  // namespace tensordict
