#include <tensordict/core/support/message.h>
#include <tensordict/models/transformer/decode.h>
#include <tensordict/models/transformer/stack.h>
#include <tensordict/nn/support/scopes.h>

#include <algorithm>
#include <cmath>
#include <limits>

namespace tensordict {
namespace detail {

// Gives the logits of the next token, doing for each token only the work that is new.
class CachedDecoder {
 public:
  /// The Transformer that is all of `model`, if its cache can serve.
  static const Transformer* find(const TensorDictModule& model) {
    if (const auto* sequence = dynamic_cast<const SequentialTensorDict*>(&model)) {
      return sequence->steps().size() == 1 ? find(*sequence->steps()[0].module) : nullptr;
    }
    // A subclass may compute something else.
    if (typeid(model) != typeid(Transformer)) return nullptr;
    const auto& found = dynamic_cast<const Transformer&>(model);
    const bool fits = found.decoder_ && found.keys_.tokens == Key("tokens") && !found.keys_.tokens_mask &&
                      found.options_.pool == TransformerOptions::Pool::None;
    return fits ? &found : nullptr;
  }

  CachedDecoder(const Transformer& model, const TensorDict& prompt, int64_t max_tokens)
      : model_(&model), caches_(model.options_.decoder_layers) {
    const TensorDict encoded = model.encode(prompt);
    memory_ = {encoded.get("memory", {}), encoded.get("source_mask", {})};
    const int64_t context = model.options_.context;
    const int64_t capacity = std::min(context, prompt.get("tokens").size(1) + std::min(max_tokens, context));
    for (BlockCache& cache : caches_) cache.self.capacity = capacity;
  }

  // `tokens` is the whole text, one longer at each call.
  at::Tensor operator()(const at::Tensor& tokens) {
    const int64_t context = model_->options_.context;
    // Once the window slides, every position changes, and with it all that is cached about the tokens.
    if (tokens.size(1) > context) {
      for (BlockCache& cache : caches_) cache.self.length = 0;
    }
    const int64_t start = caches_.front().self.length;
    const at::Tensor fresh = tokens.slice(1, -context).slice(1, start);
    return model_->project(model_->decoder_->extend(fresh, start, memory_, caches_).select(1, -1));
  }

 private:
  const Transformer* model_;
  Sequence memory_;
  std::vector<BlockCache> caches_;
};

}  // namespace detail

namespace {

using detail::fail;

// The logits [B, vocabulary] of the token that follows `tokens` [B, T].
using Predictor = std::function<at::Tensor(const at::Tensor& tokens)>;

Predictor rerunning(TensorDictModule& model, const TensorDict& prompt) {
  int64_t context = std::numeric_limits<int32_t>::max();
  std::optional<Key> mask_key;
  for (const auto& part : model.modules(false)) {
    const auto* embedding = dynamic_cast<const SequenceEmbedding*>(part.get());
    if (embedding == nullptr || embedding->input().values != Key("tokens")) continue;
    context = std::min(context, embedding->context());
    if (embedding->input().mask && prompt.contains(*embedding->input().mask)) mask_key = embedding->input().mask;
  }
  return [&model, prompt, context, mask_key](const at::Tensor& tokens) {
    TensorDict td = prompt.copy();
    const at::Tensor window = tokens.slice(1, -context);
    td.set("tokens", window);
    if (mask_key) {
      const at::Tensor mask = prompt.get(*mask_key);
      td.set(*mask_key, at::constant_pad_nd(mask, {0, tokens.size(1) - mask.size(-1)}, true).slice(1, -context));
    }
    const at::Tensor logits = model.forward(td).get("logits");
    if (logits.dim() != 3 || logits.size(1) != window.size(1)) {
      fail<ShapeError>("decode: \"logits\" has shape ", logits.sizes(), ", not [batch, length, vocabulary]");
    }
    return logits.select(1, -1);
  };
}

// [B, 1], on the CPU.
at::Tensor choose(const at::Tensor& logits, const DecodeOptions& options) {
  at::Tensor scores = logits.to(at::kCPU, at::kDouble);
  const auto [best, likeliest] = scores.max(-1, true);
  if (!best.isfinite().all().item<bool>()) fail<Error>("decode: the model's logits are not finite");
  if (options.temperature == 0) return likeliest;

  at::Tensor candidates;
  if (options.top_k > 0 && options.top_k < scores.size(-1)) std::tie(scores, candidates) = scores.topk(options.top_k);
  // With the best score at zero, a tiny temperature cannot overflow.
  const at::Tensor drawn = at::multinomial(((scores - best) / options.temperature).exp(), 1, false, options.generator);
  return candidates.defined() ? candidates.gather(-1, drawn) : drawn;
}

}  // namespace

at::Tensor decode(TensorDictModule& model, const TensorDict& prompt, const DecodeOptions& options) {
  if (options.max_tokens < 0 || options.top_k < 0 || !std::isfinite(options.temperature) || options.temperature < 0) {
    fail<ConfigError>("decode: max_tokens, temperature and top_k must be 0 or more");
  }
  at::Tensor tokens = prompt.get("tokens");
  if (prompt.dim() != 1 || tokens.dim() != 2 || tokens.size(1) == 0) {
    fail<ShapeError>("decode: \"tokens\" must be [batch, length] with at least one token, but has shape ",
                     tokens.sizes(), " and batch size ", prompt.batch_size());
  }
  if (!at::isIntegralType(tokens.scalar_type(), false)) {
    fail<TypeError>("decode: \"tokens\" must hold integers, not ", tokens.scalar_type());
  }
  tokens = tokens.to(at::kLong);

  const detail::Evaluating evaluating(model);
  const Transformer* transformer = detail::CachedDecoder::find(model);
  const Predictor predict = transformer != nullptr ? detail::CachedDecoder(*transformer, prompt, options.max_tokens)
                                                   : rerunning(model, prompt);

  const int64_t prompt_length = tokens.size(1);
  at::Tensor finished = at::zeros({tokens.size(0), 1}, at::kBool);
  for (int64_t i = 0; i < options.max_tokens && !finished.all().item<bool>(); ++i) {
    at::Tensor next = choose(predict(tokens), options);
    if (options.stop_token) {
      next.masked_fill_(finished, *options.stop_token);
      finished = next.eq(*options.stop_token);
    }
    tokens = at::cat({tokens, next.to(tokens.device())}, 1);
  }
  return tokens.slice(1, prompt_length).contiguous();
}

}  // namespace tensordict
