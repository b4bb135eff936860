#include <tensordict/models/config/field_access.h>
#include <tensordict/models/modules/transformer/fields.h>
#include <tensordict/models/modules/transformer/layers.h>

namespace tensordict::detail {

Fields common_fields(TransformerOptions& o) {
  return {
      Field("norm", o.norm, "An `rms` norm neither centres nor has a bias.").choices("layer rms"),
      Field("norm_weights", o.norm_weights, "Whether the norms have weights."),
      Field("norm_eps", o.norm_eps, "Added to the variance in each norm.").within(1e-30, 1),
      Field("bias", o.bias, "In the linear layers and the norms."),
      Field("dropout", o.dropout, "After the embedding and each sublayer, and on the attention weights.")
          .at_least(0)
          .below(1),
      Field("init_std", o.init_std, "Of the initial weights; over √(2 × layers) for the last layer of each sublayer.")
          .within(1e-9, 10)};
}

Fields embedding_fields(TransformerOptions& o) {
  return {Field("width", o.width, "Of the vectors between blocks.").at_least(1),
          Field("embedding_norm", o.embedding_norm, "One more norm, on the embeddings."),
          Field("embedding_std", o.embedding_std, "Of the initial tables of tokens and positions.")
              .within(1e-9, 10)
              .otherwise("`init_std`")};
}

Fields attention_fields(TransformerOptions& o) {
  return {
      Field("heads", o.heads, "Must divide `width`, unless `head_width` is given.").at_least(1),
      Field("head_width", o.head_width, "").at_least(1).otherwise("`width` / `heads`"),
      Field("kv_heads", o.kv_heads, "Heads of keys and values. With fewer, each serves a group of neighbouring heads.")
          .at_least(1)
          .otherwise("`heads`"),
      Field("qk_norm", o.qk_norm, "One more norm, on each head's queries and keys."),
      Field("rotary_base", o.rotary_base,
            "Features i and i + `head_width` / 2 turn by this to the power of -2i / `head_width` for each position.")
          .at_least(1),
      Field("rotary_stretch", o.rotary_stretch, "Divides those rates, for a longer context.").at_least(1e-3),
      Field("rotary_short_wave", o.rotary_short_wave, "In positions. Shorter waves are not stretched, as in Llama 3.")
          .at_least(0)
          .otherwise("none"),
      Field("rotary_long_wave", o.rotary_long_wave, "Only longer waves are then stretched fully.")
          .at_least(0)
          .otherwise("none"),
      Field("qkv_bias", o.qkv_bias, "").otherwise("`bias`"),
      Field("attention_out_bias", o.attention_out_bias, "").otherwise("`bias`"),
      Field("zero_init", o.zero_init, "Starts the last layer of each sublayer, and an untied head, at zero.")};
}

Fields feed_forward_fields(TransformerOptions& o) {
  return {Field("hidden_width", o.hidden_width, "Of the feed-forward layers.").at_least(1).otherwise("4 × `width`"),
          Field("activation", o.activation, "").choices("gelu gelu_tanh relu silu squared_relu"),
          Field("gated", o.gated, "Makes a feed-forward layer down(activation(gate(x)) × up(x)); with `silu`, SwiGLU."),
          Field("feed_forward_bias", o.feed_forward_bias, "").otherwise("`bias`"),
          Field("pre_norm", o.pre_norm,
                "Normalises before each sublayer and at the end, or else after each residual sum.")};
}

Fields transformer_fields(TransformerOptions& o) {
  return Fields{
             Field("encoder_layers", o.encoder_layers, "").within(0, kMaxDepth),
             Field("decoder_layers", o.decoder_layers, "").within(0, kMaxDepth),
             Field("positions", o.positions,
                   "`sinusoidal` also scales the embeddings by √`width`. `rotary` turns the queries and keys of "
                   "self-attention.")
                 .choices("learned sinusoidal none rotary"),
             Field("attend", o.attend,
                   "With `ancestors`, a decoder [reads a forest](forests.md#attention-to-ancestors).")
                 .choices("sequence ancestors"),
             Field("out_features", o.out_features,
                   "The output's width. Other models have no head without it, and write `width` features.")
                 .at_least(0)
                 .otherwise("`vocab_size` for a decoder of tokens"),
             Field("pool", o.pool, "Gives one vector for a sequence, from its real positions.")
                 .choices("none last mean"),
             Field("tie_head", o.tie_head, "Whether logits over the vocabulary use the token embedding's weights.")} +
         embedding_fields(o) + attention_fields(o) + feed_forward_fields(o) + common_fields(o) +
         Fields{Field("attention_dropout", o.attention_dropout, "").at_least(0).below(1).otherwise("`dropout`"),
                Field("embedding_dropout", o.embedding_dropout, "").at_least(0).below(1).otherwise("`dropout`")};
}

void check_options(const TransformerOptions& options) {
  const auto expect = [](bool holds, const char* field, const auto&... reason) {
    if (!holds) throw OptionError("Transformer", field, c10::str(reason...));
  };
  check_fields("Transformer", transformer_fields, options);
  const TransformerOptions& o = options;
  expect(o.head_width > 0 || o.width % o.heads == 0, "heads", "heads (", o.heads, ") must divide the width (", o.width,
         ")");
  expect(o.heads % kv_heads_of(o) == 0, "kv_heads", "kv_heads (", o.kv_heads, ") must divide heads (", o.heads, ")");
  if (o.positions != TransformerOptions::Positions::Rotary) return;
  expect(head_width_of(o) % 2 == 0, "positions", "rotary positions need an even head_width, not ", head_width_of(o));
  expect(o.rotary_short_wave > 0 ? o.rotary_short_wave < o.rotary_long_wave : o.rotary_long_wave == 0,
         "rotary_short_wave", "must be above 0 and below rotary_long_wave (", o.rotary_long_wave, "), got ",
         o.rotary_short_wave);
}

}  // namespace tensordict::detail
