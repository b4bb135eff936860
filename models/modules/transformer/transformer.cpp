#include <tensordict/core/support/message.h>
#include <tensordict/models/modules/transformer/fields.h>
#include <tensordict/models/modules/transformer/stack.h>
#include <tensordict/models/transformer.h>

#include <ATen/record_function.h>

namespace tensordict {
namespace {

Keys input_keys(const TransformerOptions& options, const TransformerKeys& keys) {
  std::optional<SequenceKeys> source, tokens;
  if (options.encoder_layers > 0) source = {keys.source, keys.source_mask};
  if (options.decoder_layers > 0) tokens = {keys.tokens, keys.tokens_mask};
  return detail::sequence_keys(source, tokens);
}

// The stacks work in a tensordict of their own, so the caller's gains only the output.
SequenceKeys inner_keys(const char* values, const char* mask, bool masked) {
  return {values, masked ? std::optional<Key>(mask) : std::nullopt};
}

// [..., T, width] to [..., width]. A sequence that is all padding gives its first position, or a mean of zeros.
at::Tensor pool(const at::Tensor& hidden, const at::Tensor& mask, TransformerOptions::Pool how) {
  RECORD_USER_SCOPE("pool");
  const bool last = how == TransformerOptions::Pool::Last;
  if (!mask.defined()) return last ? hidden.select(-2, -1) : hidden.mean(-2);
  if (!last) return at::where(mask.unsqueeze(-1), hidden, 0).sum(-2) / mask.sum(-1, true).clamp_min(1);
  const at::Tensor position = (at::arange(mask.size(-1), mask.options().dtype(at::kLong)) * mask).amax(-1, true);
  return at::take_along_dim(hidden, position.unsqueeze(-1), -2).squeeze(-2);
}

}  // namespace

Transformer::Transformer(const TransformerOptions& options, const TransformerKeys& keys)
    : TensorDictModule(input_keys(options, keys), {keys.output}), options_(options), keys_(keys) {
  detail::check_options(options);
  if (in_keys().empty()) {
    throw OptionError("Transformer", "decoder_layers", "a Transformer needs encoder_layers, decoder_layers or both");
  }

  if (options.encoder_layers > 0) {
    TransformerOptions source = options;
    source.features = options.source_features;
    if (options.source_vocab_size != 0) source.vocab_size = options.source_vocab_size;
    if (options.source_context != 0) source.context = options.source_context;
    const BlockWiring wiring{.input = inner_keys("source", "source_mask", keys.source_mask.has_value()),
                             .output = "memory"};
    encoder_ =
        register_module("encoder", std::make_shared<detail::TransformerStack>(source, wiring, options.encoder_layers));
  }
  if (options.decoder_layers > 0) {
    BlockWiring wiring{
        .input = inner_keys("tokens", "tokens_mask", keys.tokens_mask.has_value()), .causal = true, .output = "hidden"};
    if (encoder_) {
      wiring.memory = inner_keys("memory", "source_mask", keys.source_mask.has_value());
      wiring.memory_width = options.width;
    }
    decoder_ =
        register_module("decoder", std::make_shared<detail::TransformerStack>(options, wiring, options.decoder_layers));
  }

  const bool reads_tokens = decoder_ && options.features == 0;
  const int64_t out_features = options.out_features == 0 && reads_tokens ? options.vocab_size : options.out_features;
  tied_ = options.tie_head && reads_tokens && out_features == options.vocab_size;
  if (!tied_ && out_features > 0) {
    const double spread = options.zero_init ? 0 : options.init_std;
    head_ = register_module("head", detail::make_linear(options.width, out_features, options.bias, spread));
  }
}

TensorDict Transformer::encode(const TensorDict& td) const {
  TensorDict inner = td.empty();
  if (!encoder_) return inner;
  inner.set("source", td.get(keys_.source));
  if (keys_.source_mask) inner.set("source_mask", td.get(*keys_.source_mask));
  detail::BlockCache* cache = detail::DecodingCache::of(*this);
  if (cache != nullptr && cache->output.defined()) return inner.set("memory", cache->output);
  encoder_->forward(inner);
  if (cache != nullptr) cache->output = inner.get("memory");
  return inner;
}

at::Tensor Transformer::project(const at::Tensor& hidden) const {
  if (!tied_) return head_ ? head_->forward(hidden) : hidden;
  RECORD_USER_SCOPE("head");
  return fast_linear(hidden, decoder_->embedding().token_weights());
}

void Transformer::compute(TensorDict& td) {
  TensorDict inner = encode(td);
  if (decoder_) {
    inner.set("tokens", td.get(keys_.tokens));
    if (keys_.tokens_mask) inner.set("tokens_mask", td.get(*keys_.tokens_mask));
    decoder_->forward(inner);
  }
  at::Tensor hidden = inner.get(decoder_ ? "hidden" : "memory");
  if (options_.pool != TransformerOptions::Pool::None) {
    hidden = pool(hidden, inner.get(decoder_ ? "tokens_mask" : "source_mask", {}), options_.pool);
  }
  if (detail::DecodingCache::wants_last_only()) hidden = hidden.slice(-2, -1);
  td.set(keys_.output, project(hidden));
}

ModulePtr Transformer::rebuild(Cloner& /*cloner*/) const { return std::make_shared<Transformer>(options_, keys_); }

}  // namespace tensordict
