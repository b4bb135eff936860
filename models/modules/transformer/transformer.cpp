#include <tensordict/core/support/message.h>
#include <tensordict/core/support/raw_memory.h>
#include <tensordict/models/modules/transformer/fields.h>
#include <tensordict/models/modules/transformer/stack.h>
#include <tensordict/models/transformer.h>
#include <tensordict/nn/support/eager.h>
#include <tensordict/nn/support/forest.h>

#include <ATen/record_function.h>

namespace tensordict {
namespace {

bool attends_to_ancestors(const TransformerOptions& options) {
  return options.attend == TransformerOptions::Attend::Ancestors;
}

Keys input_keys(const TransformerOptions& options, const TransformerKeys& keys) {
  if (attends_to_ancestors(options)) return {keys.tokens, Key("parent")};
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

void check_ancestor_options(const TransformerOptions& options, const TransformerKeys& keys) {
  if (options.encoder_layers > 0 || options.decoder_layers == 0) {
    throw OptionError("Transformer", "attend",
                      "attention to ancestors is a decoder's: it needs decoder_layers, and no encoder_layers");
  }
  if (keys.tokens_mask) detail::fail<ConfigError>("a forest has no padding, so attention to ancestors takes no mask");
}

// The `parent` and the `depth` of each node.
TensorDict read_ancestry(const TensorDict& td, const Key& tokens, bool are_vectors) {
  detail::stay_eager("attention to ancestors has kernels of its own");
  if (detail::is_recording) {
    detail::fail<Error>(
        "attention to ancestors follows the shape of each forest, so it cannot be compiled or exported");
  }
  if (const at::Tensor values = td.get(tokens); td.dim() != 1 || values.dim() != (are_vectors ? 2 : 1)) {
    detail::fail<ShapeError>("attention to ancestors needs batch size [nodes] and ", detail::quote_key(tokens),
                             are_vectors ? " [nodes, features]" : " [nodes]", ", but got ", td.batch_size(), " and ",
                             values.sizes());
  }
  const detail::ForestLevels levels = detail::levels_of(td);
  return TensorDict({{"parent", at::tensor(levels.parent, at::kLong)}, {"depth", at::tensor(levels.depth, at::kLong)}},
                    td.batch_size())
      .to(td.get(tokens).device());
}

}  // namespace

Transformer::Transformer(const TransformerOptions& options, const TransformerKeys& keys)
    : TensorDictModule(input_keys(options, keys), {keys.output}), options_(options), keys_(keys) {
  detail::check_options(options);
  if (attends_to_ancestors(options)) check_ancestor_options(options, keys);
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
    if (attends_to_ancestors(options)) wiring.input.forest = "forest";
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
  const bool is_forest = attends_to_ancestors(options_);
  if (is_forest) inner.set("forest", read_ancestry(td, keys_.tokens, options_.features > 0));
  if (decoder_) {
    inner.set("tokens", td.get(keys_.tokens));
    if (keys_.tokens_mask) inner.set("tokens_mask", td.get(*keys_.tokens_mask));
    decoder_->forward(inner);
  }
  at::Tensor hidden = inner.get(decoder_ ? "hidden" : "memory");
  if (is_forest && options_.pool == TransformerOptions::Pool::Mean) {
    RECORD_USER_SCOPE("pool");
    hidden = detail::path_means(hidden, {inner.get({"forest", "parent"}), inner.get({"forest", "depth"})});
  } else if (!is_forest && options_.pool != TransformerOptions::Pool::None) {
    hidden = pool(hidden, inner.get(decoder_ ? "tokens_mask" : "source_mask", {}), options_.pool);
  }
  if (detail::DecodingCache::wants_last_only()) hidden = hidden.slice(-2, -1);
  td.set(keys_.output, project(hidden));
}

ModulePtr Transformer::rebuild(Cloner& /*cloner*/) const { return std::make_shared<Transformer>(options_, keys_); }

}  // namespace tensordict
